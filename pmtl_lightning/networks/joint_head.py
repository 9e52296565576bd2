"""A small network on the frozen features of one or more encoders."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

DROPOUT = 0.2


class JointHead(nn.Module):
    """Draws the fine borders between large leaves that their means cannot. `whitening` has a block for each encoder."""

    centre: Tensor
    whitening: Tensor

    def __init__(self, widths: Sequence[int], units: int, leaves: int) -> None:
        super().__init__()
        self.widths, width = list(widths), sum(widths)
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("whitening", torch.eye(width))
        self.layers = nn.Sequential(nn.Linear(width, units), nn.GELU(), nn.Dropout(DROPOUT), nn.Linear(units, leaves))

    def unit_parts(self, joined: Tensor) -> Tensor:
        return torch.cat([F.normalize(part) for part in joined.split(self.widths, 1)], 1)

    def inputs(self, joined: Tensor) -> Tensor:
        """Each encoder gets an equal say, and a value is near 1 in size."""
        whitened = self.unit_parts((self.unit_parts(joined) - self.centre) @ self.whitening)
        return whitened * (sum(self.widths) / len(self.widths)) ** 0.5

    def forward(self, joined: Tensor) -> Tensor:
        return self.layers(self.inputs(joined))
