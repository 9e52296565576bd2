"""CBB-FE's fusions of the extractors' features: highway, low-rank (LMF) and plain concatenation."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pmtl_lightning.config import Fusion


class Highway(nn.Module):
    """A learnt gate mixes the joined features with a non-linear transform of them (Srivastava et al., 2015)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.transform, self.gate = nn.Linear(width, width), nn.Linear(width, width)
        nn.init.constant_(self.gate.bias, -2)  # at first, mostly carry the features through

    def forward(self, joined: Tensor) -> Tensor:
        gate = self.gate(joined).sigmoid()
        return gate * self.transform(joined).relu() + (1 - gate) * joined


class LowRank(nn.Module):
    """A linear map of the modalities' outer product, held as `rank` factors for each (Liu et al., 2018).

    Each modality gets a constant 1, so that the product also holds each modality alone.
    """

    def __init__(self, widths: Sequence[int], units: int, rank: int) -> None:
        super().__init__()
        self.widths = list(widths)
        self.factors = nn.ParameterList(torch.randn(rank, width + 1, units) / width**0.5 for width in widths)
        for factor in self.factors:
            nn.init.ones_(factor[:, -1])

    def forward(self, joined: Tensor) -> Tensor:
        parts = zip(joined.split(self.widths, 1), self.factors, strict=True)
        projected = [torch.einsum("bw,rwu->bru", F.pad(part, (0, 1), value=1), factor) for part, factor in parts]
        return torch.stack(projected).prod(0).mean(1)


class FeatureFusion(nn.Module):
    """Takes the extractors' features side by side. Each is standardised, so that no modality drowns another."""

    def __init__(self, method: str, widths: Sequence[int], leaves: int, settings: Fusion) -> None:
        super().__init__()
        self.widths, width = list(widths), sum(widths)
        self.fuse: nn.Module = nn.Identity()
        if method == "highway":
            self.fuse = Highway(width)
        elif method == "lmf":
            self.fuse, width = LowRank(widths, settings.units, settings.rank), settings.units
        self.head = nn.Sequential(nn.Dropout(settings.dropout), nn.Linear(width, leaves))

    def forward(self, joined: Tensor) -> Tensor:
        parts = [F.layer_norm(part, part.shape[1:]) for part in joined.split(self.widths, 1)]
        return self.head(self.fuse(torch.cat(parts, 1)))
