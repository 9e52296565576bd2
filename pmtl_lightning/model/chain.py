"""A level chain as a model: stored with all its ancestors, so that its folder stands alone."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pmtl_lightning.config import Level, Modality
from pmtl_lightning.model.batch import Batch
from pmtl_lightning.model.loader import Loader
from pmtl_lightning.model.scorer import Scores
from pmtl_lightning.model.weights import (
    FAMILIARITY_FILE,
    load_weights,
    load_with_encoder,
    save_weights,
    save_with_encoder,
)
from pmtl_lightning.networks.chain import Chain, ChainOutput
from pmtl_lightning.networks.extractor import PrototypeHead
from pmtl_lightning.networks.familiarity import Familiarity
from pmtl_lightning.networks.level import LevelHead, LevelNetwork
from pmtl_lightning.taxonomy import Taxonomy

SOLVED_FILE = "solved.safetensors"


def new_levels(settings: Level, taxonomy: Taxonomy) -> list[list[LevelHead]]:
    """What one stage trains: the tree's deepest level, or all of them on a shared backbone."""
    if settings.backbones == "shared":
        first = LevelNetwork(settings, _parents(taxonomy, 1))
        below = range(2, taxonomy.depth + 1)
        return [[first], *([LevelHead(settings, _parents(taxonomy, depth), first.width)] for depth in below)]
    parents = _parents(taxonomy, taxonomy.depth)
    return [[LevelNetwork(settings, parents) for _ in _names(settings, parents, taxonomy.depth)]]


def _parents(taxonomy: Taxonomy, depth: int) -> list[int]:
    return taxonomy.cut(depth).ancestors_at(depth - 1)


def _names(settings: Level, parents: list[int], depth: int) -> list[str]:
    if settings.backbones == "per-parent":
        return [f"level{depth}-{parent}" for parent in range(max(parents) + 1)]
    return [f"level{depth}"]


def save(chain: Chain, familiarity: Familiarity, folder: Path) -> dict[str, Any]:
    save_weights(familiarity, folder / FAMILIARITY_FILE)
    described = []
    for depth, level in enumerate(chain.levels, 1):
        for own, name in zip(level, _names(level[0].settings, level[0].parents.tolist(), depth), strict=True):
            if isinstance(own, LevelNetwork):
                settings = save_with_encoder(own, folder, name)
            else:  # it has the settings of the level whose backbone it shares
                save_weights(own, folder / f"{name}.safetensors")
        described.append(settings)
    return {"kind": "chain", "levels": described}


def load_levels(folder: Path, description: dict[str, Any], taxonomy: Taxonomy) -> list[list[LevelHead]]:
    levels: list[list[LevelHead]] = []
    for depth, stored in enumerate(description["levels"], 1):
        settings, parents = Level(**stored), _parents(taxonomy, depth)
        names = _names(settings, parents, depth)
        if settings.backbones == "shared" and levels:
            head = LevelHead(settings, parents, levels[0][0].width)
            levels.append([load_weights(head, folder / f"{names[0]}.safetensors")])
        else:
            build = partial(LevelNetwork, parents=parents)
            levels.append([load_with_encoder(build, settings, folder, name) for name in names])
    return levels


@torch.no_grad()
def score_pixels(chain: Chain, pixels: Tensor) -> ChainOutput:
    """In float32, so that a row's answer does not depend on its batch."""
    classes, width = len(chain.levels[-1][0].parents), chain.encoder.width
    nothing = ChainOutput(torch.zeros(0, classes), torch.zeros(0, dtype=torch.bool), torch.zeros(0, width))
    parts = [nothing, *map(chain, chain.encoder.batches(pixels))]
    return ChainOutput(*(torch.cat([part.cpu() for part in own]) for own in zip(*parts, strict=True)))


@dataclass(eq=False)
class ChainScorer:
    """After `update --add`, a solved `head` on the chain's features answers in place of the chain's own heads."""

    chain: Chain
    familiarity: Familiarity
    head: PrototypeHead | None = None
    reads: frozenset[Modality] = frozenset({"image"})

    def _run(self, batch: Batch) -> tuple[ChainOutput, Tensor]:
        if self not in batch.features:
            pixels, present = batch.pixels(self.chain.encoder.size)
            batch.features[self] = score_pixels(self.chain, pixels), present
        return batch.features[self]

    def features(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The levels' summed features, which are zero where a row has no photo, and which rows have one."""
        output, present = self._run(batch)
        return torch.zeros(len(present), self.chain.encoder.width).index_put((present,), output.features), present

    def familiar(self, batch: Batch) -> Tensor:
        features, present = self.features(batch)
        return self.familiarity(features) * present

    def __call__(self, batch: Batch) -> Scores:
        output, present = self._run(batch)
        return Scores.of(self.head(output.features).log_softmax(1) if self.head else output.log_probs, present)


def trained_on(description: dict[str, Any], taxonomy: Taxonomy) -> Taxonomy:
    """The tree of the chain's own heads."""
    return Taxonomy.from_json(description["solved_over"]) if "solved_over" in description else taxonomy


def load(folder: Path, description: dict[str, Any], loader: Loader) -> ChainScorer:
    chain = Chain(load_levels(folder, description, trained_on(description, loader.taxonomy))).to(loader.device).eval()
    width, head = chain.encoder.width, None
    if "solved_over" in description:
        head = load_weights(PrototypeHead(width, len(loader.taxonomy.leaves)), folder / SOLVED_FILE)
    return ChainScorer(chain, load_weights(Familiarity(width), folder / FAMILIARITY_FILE), head)
