"""A fusion as a model. Its members are stored whole under `members/`, so that its folder stands alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from pmtl_lightning.config import Fusion, Modality
from pmtl_lightning.model.extractor import ExtractorScorer
from pmtl_lightning.model.scorer import Batch, Loader, Scorer, Scores, Top
from pmtl_lightning.model.weights import load_weights
from pmtl_lightning.networks.feature_fusion import FeatureFusion
from pmtl_lightning.networks.score_fusion import ScoreFusion, branches, gather_evidence


def patterns(reads: Sequence[frozenset[Modality]]) -> list[list[int]]:
    """The sets of members that can answer a row: all of them, or those of one modality."""
    alone = [[member for member, own in enumerate(reads) if own == {modality}] for modality in ("text", "image")]
    return [list(range(len(reads))), *(members for members in alone if 0 < len(members) < len(reads))]


@torch.no_grad()
def fuse_scores(
    tops: Sequence[Top],
    sets: Sequence[list[int]],
    network: Callable[[int], ScoreFusion],
    groups: Sequence[Tensor],
    log_sizes: Tensor,
) -> Scores:
    """Each row is fused by the `network` of the first of the `sets` whose members have all scored it."""
    waiting = torch.ones(len(tops[0].scored), dtype=torch.bool)
    log_probs = torch.zeros(len(waiting), len(log_sizes))
    for pattern, members in enumerate(sets):
        rows = waiting & torch.stack([tops[member].scored for member in members]).all(0)
        if rows.any():
            own = [(tops[member].leaves[rows], tops[member].log_probs[rows]) for member in members]
            log_probs[rows] = network(pattern)(gather_evidence(own, groups, log_sizes))
            waiting &= ~rows
    return Scores(log_probs, ~waiting)


def mean_of(parts: Sequence[Scores]) -> Scores:
    """The mean probability under those of the models that scored each row."""
    scored = torch.stack([part.scored for part in parts])
    log_probs = torch.stack([part.log_probs for part in parts]).masked_fill(
        (~scored & scored.any(0))[..., None], -torch.inf
    )
    return Scores(log_probs.logsumexp(0).log_softmax(1), scored.any(0))


def ensemble(networks: Sequence[nn.Module], joined: Tensor) -> Tensor:
    return torch.stack([network(joined).log_softmax(1) for network in networks]).logsumexp(0).log_softmax(1)


@torch.no_grad()
def fuse_features(
    networks: Sequence[FeatureFusion], found: Sequence[tuple[Tensor, Tensor]], own: Sequence[Scores]
) -> Scores:
    """The networks' mean answer. A row that lacks a modality gets the mean of the extractors' `own` scores."""
    whole = torch.stack([present for _, present in found]).all(0)
    joined = torch.cat([features for features, _ in found], 1).to(next(networks[0].parameters()).device)
    alone = mean_of(own)
    return Scores(ensemble(networks, joined).cpu().where(whole[:, None], alone.log_probs), alone.scored)


class ScoreWeights(nn.Module):
    """A network for each of the `patterns`, and the log of each leaf's size."""

    log_sizes: Tensor

    def __init__(self, networks: Sequence[ScoreFusion], log_sizes: Tensor) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)
        self.register_buffer("log_sizes", log_sizes)


@dataclass
class ScoreFusionScorer:
    members: list[Scorer]
    weights: ScoreWeights
    groups: list[Tensor]
    reads: frozenset[Modality]

    def __call__(self, batch: Batch) -> Scores:
        tops, sets = [member(batch).top() for member in self.members], patterns([own.reads for own in self.members])
        network = cast(Callable[[int], ScoreFusion], self.weights.networks.__getitem__)
        return fuse_scores(tops, sets, network, self.groups, self.weights.log_sizes)


@dataclass
class FeatureFusionScorer:
    extractors: list[ExtractorScorer]
    networks: Sequence[FeatureFusion]
    reads: frozenset[Modality]

    def __call__(self, batch: Batch) -> Scores:
        found = [extractor.features(batch) for extractor in self.extractors]
        alone = [own.scores(*pair) for own, pair in zip(self.extractors, found, strict=True)]
        return fuse_features(self.networks, found, alone)


def load(folder: Path, description: dict[str, Any], loader: Loader) -> Scorer:
    members = loader.members(description)
    reads = frozenset().union(*(member.reads for member in members))
    files, leaves = [folder / name for name in description["files"]], len(loader.taxonomy.leaves)
    if description["method"] == "scores":
        blank = [ScoreFusion(len(own)) for own in patterns([member.reads for member in members])]
        weights = load_weights(ScoreWeights(blank, torch.zeros(leaves)), files[0])
        return ScoreFusionScorer(members, weights, branches(loader.taxonomy), reads)
    extractors = cast(list[ExtractorScorer], members)
    widths, settings = [extractor.network.encoder.width for extractor in extractors], Fusion(**description["settings"])
    networks = [
        load_weights(FeatureFusion(description["method"], widths, leaves, settings), file).to(loader.device).eval()
        for file in files
    ]
    return FeatureFusionScorer(extractors, networks, reads)
