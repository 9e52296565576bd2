"""A head on the features of frozen extractors, which are stored whole under `members/`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch

from pmtl_lightning.config import Modality
from pmtl_lightning.model.batch import Batch
from pmtl_lightning.model.extractor import ExtractorScorer
from pmtl_lightning.model.loader import Loader
from pmtl_lightning.model.scorer import Scores
from pmtl_lightning.model.weights import load_weights
from pmtl_lightning.networks.joint_head import JointHead

WEIGHTS_FILE = "head.safetensors"


@dataclass
class HeadScorer:
    """It scores only rows that every one of its extractors can read."""

    head: JointHead
    extractors: list[ExtractorScorer]
    reads: frozenset[Modality]

    @torch.no_grad()
    def __call__(self, batch: Batch) -> Scores:
        features, present = zip(*(extractor.features(batch) for extractor in self.extractors), strict=True)
        return Scores(self.head(torch.cat(features, 1)).log_softmax(1), torch.stack(present).all(0))


def load(folder: Path, description: dict[str, Any], loader: Loader) -> HeadScorer:
    extractors = cast(list[ExtractorScorer], loader.members(description))
    head = JointHead(
        [own.network.encoder.width for own in extractors], description["units"], len(loader.taxonomy.leaves)
    )
    reads = frozenset().union(*(own.reads for own in extractors))
    return HeadScorer(load_weights(head, folder / WEIGHTS_FILE).eval(), extractors, reads)
