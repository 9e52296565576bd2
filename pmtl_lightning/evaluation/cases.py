"""A judged row, and all the figures of many."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pmtl_lightning.evaluation import breakdowns
from pmtl_lightning.evaluation.confidence import confidence_metrics
from pmtl_lightning.evaluation.metrics import Outcome, summarise, with_one_spelling
from pmtl_lightning.model.calibration import Calibration
from pmtl_lightning.model.manifest import Manifest


class Case(NamedTuple):
    """`place` finds the row again. `along` has the probability of the predicted node at each level."""

    place: int
    id: str
    outcome: Outcome
    along: list[float]
    offer: str
    segment: str = ""


def figures_of(cases: Sequence[Case], manifest: Manifest, calibration: Calibration) -> dict[str, Any]:
    taxonomy, outcomes = manifest.taxonomy, with_one_spelling([case.outcome for case in cases])
    along, offers = [case.along for case in cases], [case.offer for case in cases]
    return {
        **summarise(outcomes, taxonomy),
        **confidence_metrics(outcomes, along, offers, calibration, taxonomy),
        "by_class_size": breakdowns.by_class_size(outcomes, taxonomy, manifest.sizes),
        "confused": breakdowns.confused_pairs(outcomes),
    }
