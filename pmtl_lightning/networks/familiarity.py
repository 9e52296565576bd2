"""Whether a row's features are like those of the catalog. A softmax alone can be sure of a photo of noise."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

CENTRES, AXES = 32, 256
# As multiples of the distance that nearly all new rows of the catalog stay within.
STILL_FAMILIAR, WHOLLY_STRANGE = 1.1, 1.5


class Familiarity(nn.Module):
    """The Mahalanobis distance to the nearest of a few centres, as a weight from 1 down to 0. Unfit, it gives 1."""

    centres: Tensor
    axes: Tensor
    shares: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("centres", torch.zeros(CENTRES, width))
        self.register_buffer("axes", torch.zeros(width, min(AXES, width)))
        self.register_buffer("shares", torch.zeros(min(AXES, width)))  # of each axis, which is usual spread
        self.register_buffer("scale", torch.zeros(()))

    def residuals(self, features: Tensor) -> Tensor:
        units = F.normalize(features)
        return units - self.centres[(2 * units @ self.centres.T - self.centres.square().sum(1)).argmax(1)]

    def distances(self, features: Tensor) -> Tensor:
        residuals = self.residuals(features)
        return (residuals.square().sum(1) - (residuals @ self.axes).square() @ self.shares).clamp(min=0).sqrt()

    def forward(self, features: Tensor) -> Tensor:
        room = WHOLLY_STRANGE - self.distances(features) * self.scale
        return (room / (WHOLLY_STRANGE - STILL_FAMILIAR)).clamp(0, 1)
