"""`run`: build a target and all that it needs, skipping what is done and resuming what was cut off."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pmtl_lightning.files import read_json
from pmtl_lightning.graph import Step
from pmtl_lightning.model.folder import RUN_FILE
from pmtl_lightning.pipeline import prepare
from pmtl_lightning.pipeline.building import borrow, build, build_stages, refuse_stale
from pmtl_lightning.pipeline.job import Job
from pmtl_lightning.pipeline.launch import on_ranks
from pmtl_lightning.pipeline.plan import Planner
from pmtl_lightning.pipeline.published import publish, trial_run
from pmtl_lightning.pipeline.run_folder import CACHE_SETTINGS, METRICS_FILE, REPORT_FILE
from pmtl_lightning.placement import Placement
from pmtl_lightning.progress import say

if TYPE_CHECKING:
    from pmtl_lightning.training.ranks import Ranks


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

    @property
    def report(self) -> Path:
        return self.folder / REPORT_FILE

    def __fspath__(self) -> str:
        return str(self.model)


def run(job: Job) -> RunResult:
    if Placement.current().size > 1:  # a launcher started this process, and others like it
        return on_ranks(job.config.machine, partial(run_on, job))
    job, steps, to_build = _start(job)
    if any(step.name in to_build for step in steps[1:]):
        return on_ranks(job.config.machine, partial(finish_on, job, steps, to_build))
    return _result(job, steps, to_build)


def run_on(job: Job, ranks: Ranks) -> RunResult:
    """Every rank calls this."""
    return finish_on(*ranks.on_first(lambda: _start(job)), ranks)


def finish_on(job: Job, steps: Sequence[Step], to_build: list[str], ranks: Ranks) -> RunResult:
    if remaining := [step for step in steps[1:] if step.name in to_build]:
        build_stages(job, remaining, ranks)
    return ranks.on_first(lambda: _result(job, steps, to_build))


def _start(asked: Job) -> tuple[Job, list[Step], list[str]]:
    """Plan, and do what needs no torch. Returns the sized job, its stages, and those that this run builds."""
    planner = Planner(asked, thorough=True)
    job, statuses = planner.job, planner.plan()
    refuse_stale(job, statuses)
    first, target = planner.steps[0], planner.steps[-1]
    with job.folder.lock(RUN_FILE):
        chosen = job.folder.choices().get("profile")
        if agrees := asked.config.profile != "auto" or chosen in (None, job.config.profile):
            cache = job.config.machine.model_dump(mode="json", include=CACHE_SETTINGS)
            named = {} if target is first else {"target": target.name}
            job.folder.remember(profile=job.config.profile, **cache, **named)
    if not agrees:  # a job on another kind of machine chose in the meantime
        return _start(asked)
    if not chosen:
        say(f"Using the recipe's {job.config.profile} profile. `--set profile=` takes cpu, cpu-large or gpu.")
    to_build = []
    for step, status in zip(planner.steps, statuses, strict=True):
        if status.state == "done":
            say(f"{step.name}: up to date")
        elif step.name in planner.lenders:
            borrow(planner, step)
        else:
            to_build.append(step.name)
    if first.name in to_build:
        build(planner, first, lambda _: prepare.build(planner, job.folder.partial(first.name)))
    elif planner.has_surveyed:
        prepare.write_reports(planner, job.folder.stage(first.name))
    if not to_build:  # a sweep needs its trial's figures all the same
        with trial_run(job) as trial:
            record = job.folder.finished(target.name) or {}
            publish(trial.under(target.name), job, target.name, job.folder.stage(target.name), record)
    return job, planner.steps, to_build


def _result(job: Job, steps: Sequence[Step], built: list[str]) -> RunResult:
    folder = job.folder
    _ensure_report(job, steps[-1])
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


def _ensure_report(job: Job, target: Step) -> None:
    """Only when it is of another model, since it needs torch, and a run with nothing to do should be quick."""
    folder, path = job.folder, job.folder.path / REPORT_FILE
    built = (folder.finished(target.name) or {})["id"]
    if target.reads and not (path.exists() and folder.choices().get("report") == built):
        from pmtl_lightning.pipeline.reporting import report_of

        with folder.lock(RUN_FILE):
            report_of(folder, target.name, job.origins).write(path)
            folder.remember(report=built)
