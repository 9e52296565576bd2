"""PMTL's level chain: a backbone and a head for each level, on the summed features of the levels above."""

from collections.abc import Iterator, Sequence
from typing import Self, cast

import torch
from torch import Tensor, nn

from pmtl_lightning.config import Level
from pmtl_lightning.errors import InputError
from pmtl_lightning.networks.image_encoders import PooledEncoder
from pmtl_lightning.networks.masking import log_softmax_among_siblings


class LevelNetwork(nn.Module):
    """One level. `parents` gives, for each of its classes, the class above it."""

    parents: Tensor

    def __init__(self, settings: Level, parents: Sequence[int]) -> None:
        super().__init__()
        self.encoder = PooledEncoder(settings.encoder)
        self.settings = settings
        self.head = nn.Sequential(
            nn.Dropout(settings.dropout),
            nn.Linear(self.encoder.width, settings.head_units),
            nn.ReLU() if settings.head_activation == "relu" else nn.LayerNorm(settings.head_units),
            nn.Linear(settings.head_units, len(parents)),
        )
        self.register_buffer("parents", torch.tensor(parents), persistent=False)

    def logits(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return self.head(features)

    def extend(self, above: Tensor, logits: Tensor) -> Tensor:
        """Log-probabilities of this level's classes, from those of the level above.

        The chain alone cannot mend a wrong parent, so `flat_share` of the vote goes to this level's unmasked view.
        """
        chained = above[:, self.parents] + log_softmax_among_siblings(logits, self.parents, above.shape[1])
        return torch.lerp(chained, logits.log_softmax(1), self.settings.flat_share).log_softmax(1)


class Chain(nn.Module):
    """Only the last level learns. Its ancestors stay in eval mode, so their BatchNorm statistics hold still too."""

    def __init__(self, levels: Sequence[LevelNetwork]) -> None:
        super().__init__()
        shapes = [(level.encoder.size, level.encoder.width) for level in levels]
        if len(set(shapes)) > 1:
            raise InputError(
                "The levels' features add up, so their encoders need one photo size and one feature width. "
                f"From level 1 down, they have {', '.join(map(str, shapes))}."
            )
        self.ancestors = nn.ModuleList(levels[:-1]).requires_grad_(False).eval()
        self.last = levels[-1]

    def levels(self) -> Iterator[LevelNetwork]:
        yield from cast(Iterator[LevelNetwork], self.ancestors)
        yield self.last

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.ancestors.eval()
        return self

    @torch.no_grad()
    def inherited(self, images: Tensor) -> Tensor:
        """The sum of the ancestors' pooled features."""
        features = images.new_zeros(len(images), self.last.encoder.width)
        for level in list(self.levels())[:-1]:
            features += level.encoder(images)
        return features

    def last_logits(self, images: Tensor, inherited: Tensor) -> Tensor:
        return self.last.logits(inherited + self.last.encoder(images))

    def forward(self, images: Tensor) -> Tensor:
        """Normalised log-probabilities of whole paths."""
        features = images.new_zeros(len(images), self.last.encoder.width)
        log_probs = images.new_zeros(len(images), 1)
        for level in self.levels():
            features = features + level.encoder(images)
            log_probs = level.extend(log_probs, level.logits(features))
        return log_probs
