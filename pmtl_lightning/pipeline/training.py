"""A stage's training loop, with its checkpoints and its curve. Quick stages never import Lightning."""

import random
from collections.abc import Callable

from pmtl_lightning.catalog import splits
from pmtl_lightning.pipeline.context import Context
from pmtl_lightning.pipeline.scores import ScoreRows, assess
from pmtl_lightning.training.batches import Fetch
from pmtl_lightning.training.callbacks import Logbook
from pmtl_lightning.training.module import StageModule
from pmtl_lightning.training.trainer import fit

# A training curve is for watching, so it makes do with a sample: this share of an epoch, or this many rows.
CURVE_SHARE = 0.02
CURVE_ROWS = 256


def train(context: Context, module: StageModule, fetch: Fetch, score: ScoreRows, part: str = "") -> None:
    """`part` names one of several trainings in this stage."""
    name, tracker = (
        (f"{context.step.name}, {part}", context.tracker.under(part)) if part else (context.step.name, context.tracker)
    )
    checkpoint, machine = context.folder / f"{part or 'training'}.ckpt", context.job.config.machine
    accuracy = _curve_accuracy(context, score)
    logbook = Logbook(name, module, checkpoint, machine.checkpoint_seconds, context.ranks, tracker, accuracy)
    context.seconds_before.append(logbook.seconds_before)
    fit(logbook, fetch, machine)


def _curve_accuracy(context: Context, score: ScoreRows) -> Callable[[], float | None]:
    rows = [row for row in context.unspent if context.prepared.rows[row].side in splits.HELD_OUT]
    random.Random(context.seed).shuffle(rows)
    rows = sorted(rows[: max(CURVE_ROWS, round(CURVE_SHARE * len(context.spans)))])
    return lambda: assess(context, rows, score)["leaf_accuracy"]
