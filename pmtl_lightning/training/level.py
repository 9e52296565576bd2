"""Training the last level of a chain, or all levels on a shared backbone: on batches, or on episodes."""

from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pmtl_lightning.networks.augment import augmented
from pmtl_lightning.networks.chain import Chain
from pmtl_lightning.networks.image_encoders import as_images
from pmtl_lightning.networks.level import LevelHead, LevelNetwork, Prototypes, class_means, closeness
from pmtl_lightning.networks.masking import masked_cross_entropy
from pmtl_lightning.training.batches import Schedule
from pmtl_lightning.training.module import StageModule


class LevelModule(StageModule):
    """A batch holds `pixels`, and `paths`: each row's class at each level, or -1 below where its label stops.

    It holds `inherited` where the ancestors' features were computed beforehand.
    """

    def __init__(self, chain: Chain, schedule: Schedule) -> None:
        super().__init__(chain.settings, schedule)
        self.chain = chain
        self.has_idle_weights = len(chain.learning) > 1

    def learners(self) -> tuple[nn.Module, nn.Module]:
        backbones = (own.encoder for own in self.chain.learning if isinstance(own, LevelNetwork))
        return nn.ModuleList(backbones), nn.ModuleList(cast(LevelHead, own).head for own in self.chain.learning)

    def loss(self, batch: dict[str, Tensor]) -> Tensor:
        chain, learners, total = self.chain, self.chain.learners(), []
        images = augmented(as_images(batch["pixels"]), batch["draws"], chain.settings.augment)
        paths, support = batch["paths"], torch.arange(len(images), device=images.device) < batch["supports"]
        for index, (network, heads) in enumerate(learners):
            rows: Tensor | slice = slice(None)
            if len(learners) > 1:  # a parent's network learns from that parent's rows
                own = paths[:, -2] == index
                if not own.any():
                    continue
                rows = (own | (support & (chain.settings.masking == "none"))).nonzero()[:, 0]
                if len(rows) == 1:  # BatchNorm cannot take one row, and this one counts twice
                    rows = rows.repeat(2)
            inherited = batch["inherited"][rows] if "inherited" in batch else chain.inherited(images[rows], index)
            features = network.features(images[rows], inherited)
            total += [_summed_loss(head, features, paths[rows, depth], support[rows]) for depth, head in heads.items()]
        return torch.stack(total).sum() / (~support).sum().clamp(min=1)

    @torch.no_grad()
    def place_prototypes(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """From the `pixels` and the `paths` of all the shots."""
        chain, learners = self.chain, self.chain.learners()
        found: list[list[Tensor]] = [[] for _ in learners]
        all_paths = []
        for pixels, paths in batches:
            all_paths.append(paths)
            for images in chain.encoder.batches(pixels):
                for index, (network, _) in enumerate(learners):
                    found[index].append(network.features(images, chain.inherited(images, index)).cpu())
        for features, (_, heads) in zip(map(torch.cat, found), learners, strict=True):
            for depth, head in heads.items():
                classes = torch.cat(all_paths)[:, depth]
                cast(Prototypes, head.head).place(features[classes >= 0], classes[classes >= 0])


def _summed_loss(level: LevelHead, features: Tensor, targets: Tensor, support: Tensor) -> Tensor:
    settings, parents, masking = level.settings, level.parents, level.settings.masking
    asked = ~support & (targets >= 0)
    if settings.shots:
        classes, of_support = targets[support].unique(return_inverse=True)
        logits = closeness(features, class_means(features[support], of_support, len(classes)))
        parents, targets = parents[classes], torch.searchsorted(classes, targets.contiguous())
        # The paper masks a distance with a large value, which excludes the class.
        masking = "exclude" if masking == "multiply" else masking
    else:
        logits, targets = level.logits(features), targets.clamp(min=0)
    masked = masked_cross_entropy(logits, targets, parents, masking, settings.label_smoothing)
    unmasked = F.cross_entropy(logits, targets, label_smoothing=settings.label_smoothing, reduction="none")
    return (torch.lerp(masked, unmasked, settings.unmasked_weight) * asked).sum()
