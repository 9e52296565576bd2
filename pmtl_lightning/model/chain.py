"""A level chain as a model: stored with all its ancestors, so that its folder stands alone."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from pmtl_lightning.config import Level, Modality
from pmtl_lightning.errors import InputError
from pmtl_lightning.model.scorer import Batch, Scores
from pmtl_lightning.networks.chain import Chain, LevelNetwork
from pmtl_lightning.networks.image_encoders import as_images
from pmtl_lightning.taxonomy import Taxonomy

KIND = "chain"


def new_level(settings: Level, taxonomy: Taxonomy, depth: int) -> LevelNetwork:
    return LevelNetwork(settings, taxonomy.cut(depth).ancestors_at(depth - 1))


def save_levels(chain: Chain, folder: Path) -> dict[str, Any]:
    """Write each level's weights, and return the description from which `load_levels` builds them again."""
    described = []
    for depth, level in enumerate(chain.levels(), 1):
        weights = {name: tensor.cpu().contiguous() for name, tensor in level.state_dict().items()}
        save_file(weights, folder / f"level{depth}.safetensors")
        described.append(level.settings.model_copy(update={"encoder": level.encoder.blank_settings()}))
    return {"kind": KIND, "levels": [settings.model_dump(mode="json") for settings in described]}


def load_levels(folder: Path, description: dict[str, Any], taxonomy: Taxonomy) -> list[LevelNetwork]:
    levels = []
    for depth, settings in enumerate(description["levels"], 1):
        levels.append(new_level(Level.model_validate(settings), taxonomy, depth))
        weights = folder / f"level{depth}.safetensors"
        try:
            levels[-1].load_state_dict(load_file(weights))
        except (OSError, SafetensorError, RuntimeError) as error:
            raise InputError(f"The weights in {weights} are missing or damaged: {error}") from error
    return levels


@torch.no_grad()
def score_pixels(chain: Chain, pixels: Tensor) -> Tensor:
    """In float32, so that a row's answer does not depend on its batch."""
    return chain(as_images(pixels.to(chain.last.parents.device))).cpu()


class ChainScorer:
    reads: frozenset[Modality] = frozenset({"image"})

    def __init__(self, folder: Path, description: dict[str, Any], taxonomy: Taxonomy, device: torch.device) -> None:
        self.chain = Chain(load_levels(folder, description, taxonomy)).to(device).eval()

    def __call__(self, batch: Batch) -> Scores:
        pixels, present = batch.pixels(self.chain.last.encoder.size)
        log_probs = torch.zeros(len(present), len(self.chain.last.parents))
        if len(pixels):
            log_probs[present] = score_pixels(self.chain, pixels)
        return Scores(log_probs, present)
