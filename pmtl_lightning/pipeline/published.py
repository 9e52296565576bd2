"""What W&B is told of a stage. Titles, photos and weights go only when `wandb.upload` names them."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pmtl_lightning.catalog import splits
from pmtl_lightning.files import read_json
from pmtl_lightning.graph import Step
from pmtl_lightning.model.folder import MODEL_FILE, model_files
from pmtl_lightning.pipeline.job import Job
from pmtl_lightning.pipeline.prepare import SUMMARY_FILE
from pmtl_lightning.pipeline.run_folder import METRICS_FILE, Record
from pmtl_lightning.taxonomy import Taxonomy, show
from pmtl_lightning.training.tracking import SECONDS_FOR_WEIGHTS, Tracker, sweep_trial, tracked_run

MOST_MISTAKES = 100


@contextmanager
def trial_run(job: Job) -> Iterator[Tracker]:
    """A sweep's trial has one run for all its stages."""
    if not (trial := sweep_trial()):
        yield Tracker()
        return
    with tracked_run(job.config.wandb, job.folder.path, id=trial, group=job.config.wandb.group) as tracker:
        yield tracker


@contextmanager
def stage_run(job: Job, step: Step, trial: Tracker) -> Iterator[Tracker]:
    """The run of a stage that has begun. Its id is in the stage's folder, so a resumed stage goes on in it."""
    folder, settings = job.folder, job.config.wandb
    record = folder.unfinished(step.name) or {}
    parents = {name: folder.finished(name) or {} for name in step.parents}
    config = {key: record[key] for key in ("kind", "seed", "fingerprint", "versions")} | record["settings"]
    config |= {"recipe": Path(job.config.recipe).stem, "parents": {name: own["id"] for name, own in parents.items()}}
    config |= {"repeat": job.config.repeat, "out": str(folder.path)}
    if sweep_trial():
        if trial.run:
            trial.run.config.update({step.name: config})
        yield trial.under(step.name)
        return
    group = settings.group or f"{folder.path.resolve().name}-{folder.choices()['id']}"
    with tracked_run(
        settings, folder.path, id=record["id"], name=step.name, job_type=record["kind"], group=group, config=config
    ) as tracker:
        if tracker.run and not tracker.run.offline:  # offline, W&B refuses this, and the config's `parents` remain
            tracker.attempt(lambda: [tracker.run.use_artifact(_lineage(*parent)) for parent in parents.items()])
        yield tracker


def _lineage(name: str, record: Record) -> Any:
    """A few digests that stand for a stage's output. W&B joins equal artifacts, which links parent to child."""
    import wandb

    artifact = wandb.Artifact(name, type="stage")
    with artifact.new_file("stage.json") as file:
        json.dump({key: record[key] for key in ("id", "fingerprint", "output")}, file)
    return artifact


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    numbers = {key: value for key, value in metrics.items() if isinstance(value, int | float)}
    for key in ("accuracy", "accuracy_given_parent", "nodes_by_level"):
        numbers |= {f"{key}/level{level}": value for level, value in enumerate(metrics.get(key, []), 1)}
    return numbers


def publish(tracker: Tracker, job: Job, name: str, folder: Path, record: Record) -> None:
    """`folder` holds the stage's files, and `record` is its `stage.json` with its marker."""
    if not tracker.run:
        return
    tracker.log({"seconds": record["seconds"]})
    tracker.table("comparison", record.get("comparison", []))
    if (folder / SUMMARY_FILE).exists():
        summary = read_json(folder / SUMMARY_FILE)
        counts = {f"findings/{finding['kind']}": finding["count"] for finding in summary["findings"]}
        tracker.log(_numbers(summary) | counts)
    if (folder / METRICS_FILE).exists():
        for side, metrics in read_json(folder / METRICS_FILE).items():
            tracker.under(side).log(_numbers(metrics))
            tracker.under(side).table("per_class", metrics["per_class"])
        if {"titles", "photos"} & set(job.config.wandb.upload):
            tracker.attempt(lambda: tracker.table("held-out/mistakes", _mistakes(job, folder)), SECONDS_FOR_WEIGHTS)
    tracker.attempt(lambda: tracker.run.log_artifact(_lineage(name, record)))
    if "weights" in job.config.wandb.upload and (folder / MODEL_FILE).exists():
        tracker.attempt(lambda: tracker.run.log_artifact(_model(name, folder)), SECONDS_FOR_WEIGHTS)


def _model(name: str, folder: Path) -> Any:
    import wandb

    model = wandb.Artifact(f"{name}-model", type="model")
    for file in model_files(folder):
        model.add_file(str(folder / file), file.as_posix())
    return model


def _mistakes(job: Job, folder: Path) -> list[dict[str, Any]]:
    """The held-out rows that the model was surest of and got wrong."""
    import wandb

    from pmtl_lightning.catalog.images import THUMBNAIL_SIZE
    from pmtl_lightning.catalog.pixels import decoded_photos
    from pmtl_lightning.catalog.prepared import Prepared
    from pmtl_lightning.pipeline.unseen import UNSEEN_FILE, Unseen

    rows, unseen = Prepared.load(job.folder.stage("prepare")).rows, Unseen.load(folder / UNSEEN_FILE)
    taxonomy = Taxonomy.from_json(read_json(folder / MODEL_FILE)["taxonomy"])
    best = zip(unseen.log_probs[:, 0].exp().tolist(), unseen.rows.tolist(), unseen.leaves[:, 0].tolist(), strict=True)
    answers = ((chance, rows[row], taxonomy.leaves[leaf]) for chance, row, leaf in best)
    wrong = [
        (row, path, chance)
        for chance, row, path in sorted(answers, reverse=True)
        if row.side in splits.HELD_OUT and path[: len(row.label)] != row.label[: len(path)]
    ]
    wrong = sorted(wrong[:MOST_MISTAKES])
    lines = [
        {"id": row.id, "category": show(row.label), "predicted": show(path), "confidence": chance}
        | ({"title": row.title} if "titles" in job.config.wandb.upload else {})
        for row, path, chance in wrong
    ]
    if "photos" in job.config.wandb.upload and any(row.photo for row, _, _ in wrong):
        for line, pixels in zip(
            lines, decoded_photos(job.origins, [row for row, _, _ in wrong], THUMBNAIL_SIZE), strict=True
        ):
            line["photo"] = wandb.Image(pixels)
    return lines
