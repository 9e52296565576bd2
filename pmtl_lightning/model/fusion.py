"""A fusion as a model. Its members are stored whole under `members/`, so that its folder stands alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from pmtl_lightning.catalog.images import CHECK_SIZE
from pmtl_lightning.config import Fusion, Modality
from pmtl_lightning.model.batch import Batch
from pmtl_lightning.model.cascade import Gate, cascaded
from pmtl_lightning.model.extractor import ExtractorScorer
from pmtl_lightning.model.loader import Loader
from pmtl_lightning.model.manifest import reads_of
from pmtl_lightning.model.scorer import Reader, Scorer, Scores, Top
from pmtl_lightning.model.weights import load_weights
from pmtl_lightning.networks.feature_fusion import FeatureFusion
from pmtl_lightning.networks.score_fusion import ScoreFusion, branches, shortlist_of


def patterns(members: Mapping[str, Any]) -> list[list[int]]:
    """From the members' descriptions, the sets that can answer a row: all, those of one modality, or the n-grams."""
    described = list(enumerate(members.values()))
    sets = [
        [place for place, _ in described],
        *([place for place, own in described if reads_of(own) == {modality}] for modality in ("text", "image")),
        [place for place, own in described if own["kind"] == "ngram"],
    ]
    return [own for place, own in enumerate(sets) if own and own not in sets[:place]]


@torch.no_grad()
def fuse_scores(
    tops: Mapping[int, Top],
    sets: Sequence[list[int]],
    network: Callable[[int], ScoreFusion],
    groups: Sequence[Tensor],
    log_sizes: Tensor,
) -> Scores:
    """Each row is fused by the `network` of the first of the `sets` whose members have all scored it."""
    waiting = torch.ones_like(next(iter(tops.values())).scored)
    log_probs = torch.zeros(len(waiting), len(log_sizes))
    for pattern, members in enumerate(sets):
        if not tops.keys() >= set(members):
            continue
        rows = waiting & torch.stack([tops[member].scored for member in members]).all(0)
        if rows.any():
            own = [(tops[member].leaves[rows], tops[member].log_probs[rows]) for member in members]
            log_probs[rows] = network(pattern)(shortlist_of(own, groups, log_sizes))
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
    sets: list[list[int]]
    gates: list[Gate]
    weights: ScoreWeights
    groups: list[Tensor]
    reads: frozenset[Modality]

    @cached_property
    def readers(self) -> dict[int, Reader]:
        return {place: own for place, own in enumerate(self.members) if isinstance(own, Reader)}

    def __call__(self, batch: Batch) -> Scores:
        network = cast(Callable[[int], ScoreFusion], self.weights.networks.__getitem__)
        part, places = batch, torch.arange(len(batch.products))
        tops: dict[int, Top] = {}

        def score(members: Sequence[int] | None, rows: Tensor) -> Scores:
            nonlocal part, places, tops
            if len(rows) < len(places):
                kept = torch.searchsorted(places, rows)
                part, places = part.subset(kept), rows
                tops = {member: Top(*(own[kept] for own in top)) for member, top in tops.items()}
            for member in (own for own in members or self.sets[0] if own not in tops):
                tops[member] = self.members[member](part).top()
            log_probs, scored = fuse_scores(tops, self.sets, network, self.groups, self.weights.log_sizes)
            if members is None:
                batch.doubtful = None if part is batch else (part, rows)
                return Scores(log_probs, scored)
            # A strange title may come with a familiar photo.
            for reader in filter(None, map(self.readers.get, members)):
                scored &= reader.familiar(part) == 1
            return Scores(log_probs, scored)

        batch.doubtful = Batch([]), places[:0]
        if self.gates and "image" in self.reads and not batch.photos:
            batch.pixels(CHECK_SIZE)  # a broken photo is noted even where it is not needed
        return cascaded(len(places), self.gates, score)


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
        sets, gates = patterns(description["members"]), [Gate(*own) for own in description["gates"]]
        weights = load_weights(ScoreWeights([ScoreFusion(len(own)) for own in sets], torch.zeros(leaves)), files[0])
        for member in members if description["bf16"] and loader.device.type == "cpu" and not loader.exact else ():
            if isinstance(member, ExtractorScorer):
                member.use_bf16()
        return ScoreFusionScorer(members, sets, gates, weights, branches(loader.taxonomy), reads)
    extractors = cast(list[ExtractorScorer], members)
    widths, settings = [extractor.network.encoder.width for extractor in extractors], Fusion(**description["settings"])
    networks = [
        load_weights(FeatureFusion(description["method"], widths, leaves, settings), file).to(loader.device).eval()
        for file in files
    ]
    return FeatureFusionScorer(extractors, networks, reads)
