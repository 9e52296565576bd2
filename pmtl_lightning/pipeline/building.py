"""One stage from its lock to its marker: built here, or taken from another run."""

import gc
import platform
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module, metadata
from typing import TYPE_CHECKING, Any

from pmtl_lightning.errors import InputError
from pmtl_lightning.files import digest, naming_a_full_disk
from pmtl_lightning.graph import Step
from pmtl_lightning.pipeline.job import Job
from pmtl_lightning.pipeline.plan import Planner, Status
from pmtl_lightning.pipeline.published import publish, stage_run, trial_run
from pmtl_lightning.pipeline.run_folder import Record
from pmtl_lightning.progress import duration, say
from pmtl_lightning.training.tracking import Tracker

if TYPE_CHECKING:
    from pmtl_lightning.training.ranks import Ranks

LIBRARIES = ("pmtl-stage", "torch", "torchvision", "lightning", "timm", "transformers", "numpy", "numba", "pillow")
LONG_SECONDS = 10


def refuse_stale(job: Job, statuses: Sequence[Status]) -> None:
    stale = "".join(f"\n  {status.stage}: {status.why}" for status in statuses if status.state == "stale")
    if stale and not job.force:
        raise InputError(
            f"{job.folder.path} holds stages that are out of date:{stale}\n"
            "Add --force to build them again, or keep them and use another --out."
        )


def build_stages(job: Job, steps: Sequence[Step], ranks: Ranks, planner: Planner | None = None) -> None:
    """Every rank calls this. `update` brings a planner of its own."""
    import torch

    from pmtl_lightning.pipeline.context import Context

    if not job.folder.finished("prepare"):
        raise InputError(f"{platform.node()} does not see {job.folder.path.absolute()}. Put --out on a shared disk.")
    planner = planner or Planner(job, thorough=True)

    def work(step: Step, tracker: Tracker) -> Record:
        module = import_module(f"pmtl_lightning.pipeline.{planner.builder(step)}")
        with ExitStack() as held:
            marker = module.build(context := Context(job, step, ranks, tracker, held))
            return {**marker, "seconds": sum(context.seconds_before)}

    # Training reseeds torch, and a Python caller has draws of its own.
    with torch.random.fork_rng(devices=[]), ExitStack() as held:
        trial = held.enter_context(trial_run(job)) if ranks.first else Tracker()
        for step in steps:
            started = time.monotonic()
            build(planner, step, partial(work, step), ranks.on_first, trial)
            if time.monotonic() - started > LONG_SECONDS:
                gc.collect()  # cycles, as of a module and its Trainer, may hold gigabytes


def build(
    planner: Planner,
    step: Step,
    work: Callable[[Tracker], Record],
    on_first: Callable[[Callable[[], Any]], Any] = lambda work: work(),
    trial: Tracker = Tracker(),  # noqa: B008 - it is frozen
) -> None:
    job, folder, name, tracker = planner.job, planner.folder, step.name, Tracker()
    with naming_a_full_disk(folder.path), ExitStack() as lock, ExitStack() as tracking:

        def begin() -> bool:
            nonlocal tracker
            lock.enter_context(folder.lock(name))
            state = _state_under_lock(planner, step)
            if state != "done":
                wanted = planner.wanted(step)
                record = {"id": uuid.uuid4().hex[:12], "fingerprint": digest(wanted), **wanted, "seed": job.config.seed}
                record |= {"step": step.to_json(), "start": planner.start(step)}
                folder.begin(name, {**record, "versions": _versions()}, resume=state == "interrupted")
                tracker = tracking.enter_context(stage_run(job, step, trial))
            return state != "done"

        def finish(marker: Record) -> None:
            # W&B first: a stage that is cut off in between is published again, and a finished one never is.
            publish(tracker, job, name, folder.partial(name), (folder.unfinished(name) or {}) | marker)
            tracking.close()
            folder.finish(name, marker)
            say(f"{name}: done in {duration(marker['seconds'])}")

        if on_first(begin):
            started = time.monotonic()
            marker = work(tracker)
            seconds = round(marker.get("seconds", 0) + time.monotonic() - started, 1)
            on_first(lambda: finish({**marker, "seconds": seconds}))


def borrow(planner: Planner, step: Step) -> None:
    lender = planner.lenders[step.name]
    with naming_a_full_disk(planner.folder.path), planner.folder.lock(step.name):
        if _state_under_lock(planner, step) != "done":
            planner.folder.copy_from(lender, step.name)
            say(f"{step.name}: taken from {lender.path}")


def _state_under_lock(planner: Planner, step: Step) -> str:
    """Asked again, since another job may have got here first, or a parent came out as it was before."""
    status = planner.status(step, unsettled=[])
    refuse_stale(planner.job, [status])
    return status.state


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions
