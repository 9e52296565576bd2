"""An encoder under a flat head over the leaves."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pmtl_lightning.config import Extractor, ImageEncoder, TextEncoder
from pmtl_lightning.networks.image_encoders import PooledEncoder
from pmtl_lightning.networks.text_encoders import SentenceEncoder


def new_encoder(settings: ImageEncoder | TextEncoder) -> PooledEncoder | SentenceEncoder:
    return PooledEncoder(settings) if isinstance(settings, ImageEncoder) else SentenceEncoder(settings)


class PrototypeHead(nn.Module):
    """The cosine to each leaf's mean, in a space where the spread within leaves is the same in all directions.

    A leaf with one row counts as much as one with thousands, which suits a long tail.
    """

    centre: Tensor
    whitening: Tensor
    prototypes: Tensor

    def __init__(self, width: int, leaves: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("whitening", torch.eye(width))
        self.register_buffer("prototypes", torch.zeros(leaves, width))

    def centred(self, features: Tensor) -> Tensor:
        return F.normalize(F.normalize(features) - self.centre)

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(self.centred(features) @ self.whitening) @ self.prototypes.T


class ExtractorNetwork(nn.Module):
    def __init__(self, settings: Extractor, leaves: int, solved: bool = False) -> None:
        super().__init__()
        self.encoder, self.settings = new_encoder(settings.encoder), settings
        self.head = self.new_head(leaves, solved)

    def new_head(self, leaves: int, solved: bool = False) -> nn.Module:
        trained = nn.Sequential(nn.Dropout(self.settings.dropout), nn.Linear(self.encoder.width, leaves))
        return trained if self.settings.fine_tune and not solved else PrototypeHead(self.encoder.width, leaves)

    def logits(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return self.head(features)

    @torch.no_grad()
    def log_probs(self, features: Tensor) -> Tensor:
        return self.logits(features.to(self.encoder.device)).log_softmax(1).cpu()
