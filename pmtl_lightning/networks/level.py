"""One level of a chain: a head over that level's classes, with or without a backbone of its own."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pmtl_lightning.config import Level
from pmtl_lightning.networks.image_encoders import PooledEncoder
from pmtl_lightning.networks.masking import log_softmax_among_siblings

FAR = 1e9


def class_means(features: Tensor, classes: Tensor, count: int) -> Tensor:
    sums = features.new_zeros(count, features.shape[1]).index_add(0, classes, features)
    return sums / classes.bincount(minlength=count).clamp(min=1)[:, None]


def closeness(features: Tensor, prototypes: Tensor) -> Tensor:
    """Minus the squared distance, but for each row's own squared length, which no softmax notices."""
    with torch.autocast(features.device.type, enabled=False):
        centre = prototypes.detach().mean(0)  # far from the origin, float32 would lose the differences
        features, prototypes = features - centre, prototypes - centre
        return 2 * features @ prototypes.T - prototypes.square().sum(1)


class Prototypes(nn.Module):
    """The head of a prototypical network (Snell et al., 2017): each class is the mean of its photos' features."""

    means: Tensor
    absent: Tensor

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(classes, width))
        self.register_buffer("absent", torch.zeros(classes, dtype=torch.bool))

    def place(self, features: Tensor, classes: Tensor) -> None:
        self.means.copy_(class_means(features, classes, len(self.means)))
        self.absent.copy_(classes.bincount(minlength=len(self.means)) == 0)

    def forward(self, features: Tensor) -> Tensor:
        """A class that has no photo is never the nearest."""
        return closeness(features, self.means).masked_fill(self.absent, -FAR)


class LevelHead(nn.Module):
    """`parents` gives, for each of the level's classes, the class above it."""

    parents: Tensor

    def __init__(self, settings: Level, parents: Sequence[int], width: int) -> None:
        super().__init__()
        self.settings, self.width = settings, width
        self.head: nn.Module
        if settings.shots:
            self.head = Prototypes(width, len(parents))
        else:
            self.head = nn.Sequential(
                nn.Dropout(settings.dropout),
                nn.Linear(width, settings.head_units),
                nn.ReLU() if settings.head_activation == "relu" else nn.LayerNorm(settings.head_units),
                nn.Linear(settings.head_units, len(parents)),
            )
        self.register_buffer("parents", torch.tensor(parents), persistent=False)

    def features(self, images: Tensor, inherited: Tensor | float) -> Tensor:
        assert isinstance(inherited, Tensor)
        return inherited

    def logits(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return self.head(features)

    def extend(self, above: Tensor, logits: Tensor) -> Tensor:
        """Log-probabilities of this level's classes, from those of the level above.

        The chain alone cannot mend a wrong parent, so `flat_share` of the vote goes to this level's unmasked view.
        """
        chained = above[:, self.parents] + log_softmax_among_siblings(logits, self.parents, above.shape[1])
        return torch.lerp(chained, logits.log_softmax(1), self.settings.flat_share).log_softmax(1)


class LevelNetwork(LevelHead):
    def __init__(self, settings: Level, parents: Sequence[int]) -> None:
        encoder = PooledEncoder(settings.encoder)
        super().__init__(settings, parents, encoder.width)
        self.encoder = encoder

    def features(self, images: Tensor, inherited: Tensor | float) -> Tensor:
        return inherited + self.encoder(images)
