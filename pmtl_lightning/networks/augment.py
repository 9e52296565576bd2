"""Random crops and flips of a whole batch at once, on whichever device holds it."""

import torch
from torch import Tensor
from torch.nn import functional as F

from pmtl_lightning.config import Augment

DRAWS = 5
MAX_LOG_STRETCH = 0.12
MAX_AREA = 1.1
MIN_SHIFT = 0.05


def augmented(images: Tensor, draws: Tensor, settings: Augment) -> Tensor:
    """`draws` holds `DRAWS` uniform numbers for each image, so the caller decides where randomness comes from."""
    area, stretch, flip, *shift = draws.unbind(1)
    zoom = (settings.min_area + area * (MAX_AREA - settings.min_area)).sqrt()
    stretch = ((2 * stretch - 1) * MAX_LOG_STRETCH).exp()
    transform = images.new_zeros(len(images), 2, 3)
    transform[:, 0, 0] = zoom * stretch * torch.where((flip < 0.5) & settings.flip, -1, 1)
    transform[:, 1, 1] = zoom / stretch
    transform[:, :, 2] = (2 * torch.stack(shift, 1) - 1) * ((1 - zoom).abs() + MIN_SHIFT)[:, None]
    with torch.autocast(images.device.type, enabled=False):  # bf16 cannot tell neighbouring pixels' places apart
        grid = F.affine_grid(transform, list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, padding_mode="border", align_corners=False)
