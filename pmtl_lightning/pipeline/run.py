"""`run`: build a target and all that it needs, skipping what is done and resuming what was cut off."""

import os
import platform
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module, metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pmtl_lightning.errors import InputError
from pmtl_lightning.files import digest, read_json
from pmtl_lightning.graph import Step
from pmtl_lightning.pipeline import prepare
from pmtl_lightning.pipeline.job import Job
from pmtl_lightning.pipeline.launch import launch
from pmtl_lightning.pipeline.plan import Planner, Status
from pmtl_lightning.pipeline.run_folder import METRICS_FILE, Record
from pmtl_lightning.progress import duration, say

if TYPE_CHECKING:
    from pmtl_lightning.training.ranks import Ranks

LIBRARIES = ("pmtl-stage", "torch", "torchvision", "lightning", "timm", "transformers", "numpy", "numba", "pillow")
BUILDERS = {"text": "extractor", "image": "extractor"}


@dataclass(frozen=True)
class RunResult:
    """`metrics` holds, for each stage with a model, its metrics on the `held-out` rows and on any `test` rows.

    `comparison` holds a line for each model that a `choice` stage set side by side.
    """

    folder: Path
    target: str
    built: list[str]
    catalog: dict[str, Any]
    metrics: dict[str, dict[str, Any]]
    seconds: dict[str, float]
    comparison: list[dict[str, Any]]

    @property
    def model(self) -> Path:
        return self.folder / self.target

    def __fspath__(self) -> str:
        return str(self.model)


def run(job: Job) -> RunResult:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:  # torchrun started this process, and the other ranks
        from pmtl_lightning.training.ranks import joined

        with joined(job.config.machine) as ranks:
            job, steps, to_build = ranks.on_first(lambda: _start(job))
            build_stages(job, [step for step in steps[1:] if step.name in to_build], ranks)
            return ranks.on_first(lambda: _result(job, steps, to_build))
    job, steps, to_build = _start(job)
    if remaining := [step for step in steps[1:] if step.name in to_build]:
        if job.config.machine.devices > 1:
            launch(job, remaining)
        else:
            from pmtl_lightning.training.ranks import joined

            with joined(job.config.machine) as ranks:
                build_stages(job, remaining, ranks)
    return _result(job, steps, to_build)


def _start(job: Job) -> tuple[Job, list[Step], list[str]]:
    """Plan, and run `prepare`, which needs no torch. Returns the sized job, its stages, and those not done."""
    planner = Planner(job, thorough=True)
    job, statuses = planner.job, planner.plan()
    _refuse_stale(job, statuses)
    first, target = planner.steps[0], planner.steps[-1]
    for status in statuses:
        if status.state == "done":
            say(f"{status.stage}: up to date")
    if not job.folder.choices():
        say(f"Using the recipe's {job.config.profile} profile. `--set profile=` takes cpu, cpu-large or gpu.")
    job.folder.remember(None if target is first else target.name, job.config.profile)
    if statuses[0].state != "done":
        _build(planner, first, lambda: prepare.build(planner, job.folder.partial(first.name)), lambda work: work())
    elif planner.has_surveyed:
        prepare.write_reports(planner, job.folder.stage(first.name))
    return job, planner.steps, [status.stage for status in statuses if status.state != "done"]


def _refuse_stale(job: Job, statuses: Sequence[Status]) -> None:
    stale = "".join(f"\n  {status.stage}: {status.why}" for status in statuses if status.state == "stale")
    if stale and not job.force:
        raise InputError(
            f"{job.folder.path} holds stages that are out of date:{stale}\n"
            "Add --force to build them again, or keep them and use another --out."
        )


def build_stages(job: Job, steps: Sequence[Step], ranks: "Ranks") -> None:
    """Every rank calls this. A stage is built by the module that is named after its kind, or in `BUILDERS`."""
    import torch

    from pmtl_lightning.pipeline.context import Context

    planner = Planner(job, thorough=True)
    with torch.random.fork_rng(devices=[]):  # training reseeds torch, and a Python caller has draws of its own
        for step in steps:
            build = import_module(
                f"pmtl_lightning.pipeline.{BUILDERS.get(step.settings.kind, step.settings.kind)}"
            ).build
            _build(planner, step, partial(build, Context(job, step, ranks)), ranks.on_first)


def _build(
    planner: Planner, step: Step, work: Callable[[], Record], on_first: Callable[[Callable[[], Any]], Any]
) -> None:
    job, started = planner.job, time.monotonic()
    with ExitStack() as held:

        def begin() -> bool:
            held.enter_context(job.folder.lock(step.name))
            # Asked again under the lock: another job may have got here, or a parent came out as it was before.
            status = planner.status(step, unsettled=[])
            _refuse_stale(job, [status])
            if status.state != "done":
                wanted = planner.wanted(step)
                record = {"fingerprint": digest(wanted), **wanted, "seed": job.config.seed, "versions": _versions()}
                job.folder.begin(step.name, record, resume=status.state == "interrupted")
            return status.state != "done"

        if on_first(begin):
            marker = work()
            seconds = round(time.monotonic() - started, 1)
            on_first(lambda: job.folder.finish(step.name, {**marker, "seconds": seconds}))
            say(f"{step.name}: done in {duration(seconds)}")


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions


def _result(job: Job, steps: Sequence[Step], built: list[str]) -> RunResult:
    folder = job.folder
    reports = {step.name: folder.stage(step.name) / METRICS_FILE for step in steps}
    return RunResult(
        folder.path,
        steps[-1].name,
        built,
        read_json(folder.stage("prepare") / prepare.SUMMARY_FILE),
        {name: read_json(path) for name, path in reports.items() if path.exists()},
        {step.name: (folder.finished(step.name) or {})["seconds"] for step in steps},
        (folder.finished(steps[-1].name) or {}).get("comparison", []),
    )
