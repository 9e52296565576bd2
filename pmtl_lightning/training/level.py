"""Training one level of a chain."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pmtl_lightning.networks.augment import augmented
from pmtl_lightning.networks.chain import Chain
from pmtl_lightning.networks.image_encoders import as_images
from pmtl_lightning.networks.masking import masked_cross_entropy
from pmtl_lightning.training.batches import Schedule
from pmtl_lightning.training.module import StageModule


class LevelModule(StageModule):
    """A batch holds `pixels` and `targets`, and `inherited` where the ancestors' features were computed beforehand."""

    def __init__(self, chain: Chain, schedule: Schedule) -> None:
        super().__init__(chain.last.settings, schedule)
        self.chain = chain

    def learners(self) -> tuple[nn.Module, nn.Module]:
        return self.chain.last.encoder, self.chain.last.head

    def loss(self, batch: dict[str, Tensor]) -> Tensor:
        level, targets = self.chain.last, batch["targets"]
        settings = level.settings
        images = augmented(as_images(batch["pixels"]), batch["draws"], settings.augment)
        inherited = batch["inherited"] if "inherited" in batch else self.chain.inherited(images)
        logits = self.chain.last_logits(images, inherited)
        masked = masked_cross_entropy(logits, targets, level.parents, settings.masking, settings.label_smoothing)
        unmasked = F.cross_entropy(logits, targets, label_smoothing=settings.label_smoothing)
        return torch.lerp(masked, unmasked, settings.unmasked_weight)
