"""PMTL's level chain, and the protocols that its paper compares it with."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from pmtl_lightning.errors import InputError
from pmtl_lightning.networks.image_encoders import PooledEncoder
from pmtl_lightning.networks.level import LevelHead, LevelNetwork


class ChainOutput(NamedTuple):
    """`impossible` marks the rows in which the levels' raw best classes, unmasked, form no path of the tree."""

    log_probs: Tensor
    impossible: Tensor
    features: Tensor  # what the last level's first head read


class Chain(nn.Module):
    """A level is a list of networks: one, or one for each class of the level above.

    Only the last level learns, unless all share one backbone. Frozen levels stay in eval mode, so that their BatchNorm
    statistics hold still too.
    """

    def __init__(self, levels: Sequence[Sequence[LevelHead]]) -> None:
        super().__init__()
        self.levels = [list(level) for level in levels]
        self.settings = levels[-1][0].settings
        self.first_learner = 0 if self.settings.backbones == "shared" else len(levels) - 1
        self.frozen = nn.ModuleList(own for level in levels[: self.first_learner] for own in level)
        self.learning = nn.ModuleList(own for level in levels[self.first_learner :] for own in level)
        self.frozen.requires_grad_(False).eval()
        self._check()

    def _check(self) -> None:
        sizes = [level[0].encoder.size for level in self.levels if isinstance(level[0], LevelNetwork)]
        if len(set(sizes)) > 1:
            raise InputError(f"The levels' encoders need one photo size. From level 1 down, they have {sizes}.")
        for above, level in pairwise(self.levels):
            if level[0].settings.inherit and level[0].width != above[0].width:
                widths = [own[0].width for own in self.levels]
                raise InputError(
                    f"The levels' features add up, and need one width. From level 1 down, they have {widths}."
                )
            if level[0].settings.inherit and len(above) > len(level):
                raise InputError("A level that inherits from one with `backbones: per-parent` needs that setting too.")

    @property
    def encoder(self) -> PooledEncoder:
        """A backbone that learns. All take photos as it does."""
        return cast(LevelNetwork, self.learning[0]).encoder

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.frozen.eval()
        return self

    def learners(self) -> list[tuple[LevelHead, dict[int, LevelHead]]]:
        """Each network whose backbone learns, with the heads that read its features, by level from 0."""
        if len(self.levels[-1]) > 1:
            return [(own, {len(self.levels) - 1: own}) for own in self.levels[-1]]
        heads = {depth: self.levels[depth][0] for depth in range(self.first_learner, len(self.levels))}
        return [(heads[self.first_learner], heads)]

    def ancestors(self, learner: int = 0) -> list[PooledEncoder]:
        """The frozen backbones whose features a learner inherits, from the top down."""
        found, index = [], learner
        for above, level in reversed(list(pairwise(self.levels[: self.first_learner + 1]))):
            if not level[0].settings.inherit:
                break
            if isinstance(network := above[index := _owner(above, index)], LevelNetwork):
                found.append(network.encoder)
        return found[::-1]

    @torch.no_grad()
    def inherited(self, images: Tensor, learner: int = 0) -> Tensor | float:
        return sum((encoder(images) for encoder in self.ancestors(learner)), 0.0)

    def forward(self, images: Tensor) -> ChainOutput:
        """Normalised log-probabilities of whole paths."""
        output = self._once(images)
        if not self.settings.mirror:
            return output
        return output._replace(
            log_probs=(output.log_probs + self._once(images.flip(3)).log_probs).div(2).log_softmax(1)
        )

    def _once(self, images: Tensor) -> ChainOutput:
        count = images.shape[0]  # `len` would fix the batch size in an ONNX graph
        log_probs, rows = images.new_zeros(count, 1), torch.arange(count, device=images.device)
        raw, impossible = torch.zeros_like(rows), rows < 0
        features: list[Tensor] = []
        above: list[LevelHead] = []
        for level in self.levels:
            first, inherits = level[0], bool(above) and level[0].settings.inherit
            features = [
                own.features(images, features[_owner(above, index)] if inherits else 0.0)
                for index, own in enumerate(level)
            ]
            logits = torch.stack([own.logits(found) for own, found in zip(level, features, strict=True)], 1)
            # Each class is scored by its own parent's network.
            owners = first.parents * (len(level) > 1)
            log_probs = first.extend(log_probs, logits.gather(1, owners.expand(count, 1, -1))[:, 0])
            best = logits[rows, raw * (len(level) > 1)].argmax(1)
            raw, impossible, above = best, impossible | (first.parents[best] != raw), level
        return ChainOutput(log_probs, impossible, features[0])


def _owner(level: Sequence[LevelHead], class_index: int) -> int:
    """Which of a level's networks scores one of its classes."""
    return int(level[0].parents[class_index]) if len(level) > 1 else 0
