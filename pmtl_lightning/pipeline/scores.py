"""A stage's scores for the prepared rows: judged, stored and calibrated. The ranks share the work."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from pmtl_lightning.catalog import splits
from pmtl_lightning.config import Modality
from pmtl_lightning.evaluation.metrics import Outcome, judge, summarise
from pmtl_lightning.files import write_json
from pmtl_lightning.model.batch import BATCH_ROWS
from pmtl_lightning.model.scorer import Scores
from pmtl_lightning.pipeline.calibrating import calibrate
from pmtl_lightning.pipeline.context import Context
from pmtl_lightning.pipeline.run_folder import METRICS_FILE
from pmtl_lightning.pipeline.unseen import UNSEEN_FILE, Unseen, unseen_alone
from pmtl_lightning.progress import Progress

ScoreRows = Callable[[Sequence[int]], Scores]

ALONE_ROWS = 6000


def _own_batches(context: Context, rows: Sequence[int], doing: str) -> Iterator[Sequence[int]]:
    """This rank's share of the rows, a batch at a time."""
    own = context.ranks.share(rows)
    with Progress(f"{context.step.name}, {doing}", len(own)) as progress:
        for start in range(0, len(own), BATCH_ROWS):
            yield (batch := own[start : start + BATCH_ROWS])
            progress.advance(len(batch))


def assess(context: Context, rows: Sequence[int], score: ScoreRows) -> dict[str, Any]:
    """The rows' metrics."""
    outcomes = [
        outcome for batch in _own_batches(context, rows, "scoring") for outcome in _judge(context, batch, score(batch))
    ]
    return summarise(context.ranks.gather(outcomes), context.taxonomy)


def _judge(context: Context, rows: Sequence[int], scores: Scores) -> list[Outcome]:
    return judge(scores, [context.prepared.rows[row].label for row in rows], context.taxonomy)


def record_scores(
    context: Context,
    score: ScoreRows,
    rows: Sequence[int] | None = None,
    prefix: str = "",
    reads: Collection[Modality] = (),
) -> None:
    """Store the model's scores for rows that are new to it, their metrics, and the calibration that they give."""
    outcomes: dict[str, list[Outcome]] = {"held-out": []}
    if context.prepared.on([splits.TEST]):
        outcomes["test"] = []
    wanted = context.unspent if rows is None else rows

    def batches() -> Iterator[tuple[Sequence[int], Scores]]:
        for name, sides in (("held-out", splits.HELD_OUT), ("", [splits.TRAIN]), ("test", [splits.TEST])):
            own = [row for row in wanted if context.prepared.rows[row].side in sides]
            for batch in _own_batches(context, sorted(own, key=context.fits.__getitem__), "scoring"):
                yield batch, (scores := score(batch))
                if name:
                    outcomes[name] += _judge(context, batch, scores)

    unseen = Unseen.joined(context.ranks.gather([Unseen.packed(batches(), len(wanted))]))
    metrics = {name: summarise(context.ranks.gather(own), context.taxonomy) for name, own in outcomes.items()}
    if context.ranks.first:
        unseen.save(context.folder / (prefix + UNSEEN_FILE))
        write_json(context.folder / (prefix + METRICS_FILE), metrics)
        calibrate(context.folder, prefix, context.prepared.rows, context.taxonomy, reads or context.step.reads)


def record_alone(context: Context, modality: Modality, score: ScoreRows, rows: Sequence[int], prefix: str) -> None:
    """Store a fusion's scores from one modality, before `record_scores` calibrates it."""
    own = [row for row in rows if context.prepared.rows[row].side != splits.TEST]
    own = context.sample(own, ALONE_ROWS)
    batches = ((batch, score(batch)) for batch in _own_batches(context, own, "scoring"))
    unseen = Unseen.joined(context.ranks.gather([Unseen.packed(batches, len(own))]))
    if context.ranks.first:
        unseen.save(context.folder / (prefix + unseen_alone(modality)))
