"""A level chain as a model: stored with all its ancestors, so that its folder stands alone."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pmtl_lightning.config import Level, Modality
from pmtl_lightning.model.scorer import Batch, Loader, Scores
from pmtl_lightning.model.weights import load_with_encoder, save_with_encoder
from pmtl_lightning.networks.chain import Chain, LevelNetwork
from pmtl_lightning.taxonomy import Taxonomy


def new_level(settings: Level, taxonomy: Taxonomy, depth: int) -> LevelNetwork:
    return LevelNetwork(settings, taxonomy.cut(depth).ancestors_at(depth - 1))


def save(chain: Chain, folder: Path) -> dict[str, Any]:
    levels = [save_with_encoder(level, folder, f"level{depth}") for depth, level in enumerate(chain.levels(), 1)]
    return {"kind": "chain", "levels": levels}


def load_levels(folder: Path, description: dict[str, Any], taxonomy: Taxonomy) -> list[LevelNetwork]:
    return [
        load_with_encoder(
            partial(new_level, taxonomy=taxonomy, depth=depth), Level(**settings), folder, f"level{depth}"
        )
        for depth, settings in enumerate(description["levels"], 1)
    ]


@torch.no_grad()
def score_pixels(chain: Chain, pixels: Tensor) -> Tensor:
    """In float32, so that a row's answer does not depend on its batch."""
    parts = [chain(images).cpu() for images in chain.last.encoder.batches(pixels)]
    return torch.cat([torch.zeros(0, len(chain.last.parents)), *parts])


@dataclass
class ChainScorer:
    chain: Chain
    reads: frozenset[Modality] = frozenset({"image"})

    def __call__(self, batch: Batch) -> Scores:
        pixels, present = batch.pixels(self.chain.last.encoder.size)
        return Scores.of(score_pixels(self.chain, pixels), present)


def load(folder: Path, description: dict[str, Any], loader: Loader) -> ChainScorer:
    return ChainScorer(Chain(load_levels(folder, description, loader.taxonomy)).to(loader.device).eval())
