"""Training a flat head over the leaves: on a fine-tuned encoder, or on fused features."""

import torch
from torch import Tensor, nn

from pmtl_lightning.config import Fusion, Image
from pmtl_lightning.networks.augment import augmented
from pmtl_lightning.networks.extractor import ExtractorNetwork
from pmtl_lightning.networks.feature_fusion import FeatureFusion
from pmtl_lightning.networks.image_encoders import as_images
from pmtl_lightning.networks.masking import span_cross_entropy
from pmtl_lightning.training.batches import Schedule
from pmtl_lightning.training.module import StageModule


class ExtractorModule(StageModule):
    """A batch holds `spans`, which are the labels, and either `tokens` or `pixels`."""

    def __init__(self, network: ExtractorNetwork, schedule: Schedule) -> None:
        super().__init__(network.settings, schedule)
        self.network = network

    def learners(self) -> tuple[nn.Module, nn.Module]:
        return self.network.encoder, self.network.head

    def loss(self, batch: dict[str, Tensor]) -> Tensor:
        settings, own_share = self.settings, 1.0
        if isinstance(settings, Image):
            inputs = augmented(as_images(batch["pixels"]), batch["draws"], settings.augment)
            if settings.mixup:
                own_share = float(torch.distributions.Beta(settings.mixup, settings.mixup).sample())
                inputs = torch.lerp(inputs.roll(1, 0), inputs, own_share)
        else:
            inputs = batch["tokens"]
        logits = self.network.logits(self.network.encoder(inputs))
        own, mixed_in = (
            span_cross_entropy(logits, batch["spans"].roll(shift, 0), settings.label_smoothing) for shift in (0, 1)
        )
        return torch.lerp(mixed_in, own, own_share)


class FusionModule(StageModule):
    """A batch holds `features` and `spans`."""

    def __init__(self, network: FeatureFusion, settings: Fusion, schedule: Schedule) -> None:
        super().__init__(settings, schedule)
        self.network = network

    def learners(self) -> tuple[nn.Module, nn.Module]:
        return self.network.fuse, self.network.head

    def loss(self, batch: dict[str, Tensor]) -> Tensor:
        return span_cross_entropy(self.network(batch["features"]), batch["spans"], self.settings.label_smoothing)
