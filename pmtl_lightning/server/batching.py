"""Concurrent requests as batches, on one thread, behind a queue of stated length."""

import asyncio
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

PATIENCE, MOST_PATIENCE = 0.5, 0.03  # a share of the last batch's time, and seconds


class OverloadError(Exception):
    pass


@dataclass(eq=False)
class _Job:
    key: Hashable
    work: Callable[[list[Any]], Sequence[Any]]
    rows: Sequence[Any]
    done: asyncio.Future[Sequence[Any]]


class Batcher:
    """A batch is what arrived while the last one ran, or just after. Single rows in turn never wait for company."""

    def __init__(self, most_waiting: int, batch_rows: int, on_batch: Callable[[int], None]) -> None:
        self.most_waiting, self.batch_rows, self.on_batch = most_waiting, batch_rows, on_batch
        self.jobs: list[_Job] = []
        self.waiting = 0  # rows
        self.thread = ThreadPoolExecutor(1, "model")
        self.task: asyncio.Task[None] | None = None

    def require_room(self, rows: int = 1) -> None:
        if self.waiting and self.waiting + rows > self.most_waiting:
            raise OverloadError(f"The queue is at its limit of {self.most_waiting:,} rows. Try again shortly.")

    async def submit(self, key: Hashable, work: Callable[[list[Any]], Sequence[Any]], rows: Sequence[Any]) -> Any:
        """`work` gives a result for each row. Jobs with one `key` have the same work, and may share a call."""
        self.require_room(len(rows))
        self.jobs.append(job := _Job(key, work, rows, asyncio.get_running_loop().create_future()))
        self.waiting += len(rows)
        if self.task is None or self.task.done():
            self.task = asyncio.create_task(self._drain())
        return await job.done

    def _take(self) -> list[_Job]:
        taken: list[_Job] = []
        left, rows = [], 0
        for job in self.jobs:
            if not taken or (job.key == taken[0].key and rows + len(job.rows) <= self.batch_rows):
                taken.append(job)
                rows += len(job.rows)
            else:
                left.append(job)
        self.jobs, self.waiting = left, self.waiting - rows
        return taken

    async def _drain(self) -> None:
        while self.jobs:
            started, jobs = time.monotonic(), self._take()
            await self._run(jobs)
            # Those just answered may be back at once. Without them, the clients would form two half batches for good.
            ended, expected = time.monotonic(), min(self.batch_rows, self.waiting + sum(len(job.rows) for job in jobs))
            patience = min(MOST_PATIENCE, PATIENCE * (ended - started))
            while expected > max(1, self.waiting) and time.monotonic() < ended + patience:
                await asyncio.sleep(0.001)

    async def _run(self, jobs: list[_Job]) -> None:
        rows = [row for job in jobs for row in job.rows]
        self.on_batch(len(rows))
        try:
            results = iter(await asyncio.get_running_loop().run_in_executor(self.thread, jobs[0].work, rows))
        except Exception as error:
            if len(jobs) == 1 and not jobs[0].done.done():
                jobs[0].done.set_exception(error)
            for job in jobs * (len(jobs) > 1):  # one client's fault must not fail the others
                await self._run([job])
            return
        for job in jobs:
            own = [next(results) for _ in job.rows]
            if not job.done.done():
                job.done.set_result(own)
