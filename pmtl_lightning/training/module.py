"""The LightningModule that every trained stage extends with its own loss."""

import math
from collections.abc import Iterable

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from pmtl_lightning.config import Trained
from pmtl_lightning.training.batches import Schedule, network_seed


def rate_factor(step: int, steps: int, warmup: float) -> float:
    """A linear warm-up, then half a cosine down to zero."""
    rising = math.ceil(warmup * steps)
    if step < rising:
        return (step + 1) / rising
    return (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2


class StageModule(LightningModule):
    """A step depends only on the weights, the optimiser and `steps_done`, so those are all that a checkpoint holds."""

    def __init__(self, settings: Trained, schedule: Schedule) -> None:
        super().__init__()
        self.settings, self.schedule = settings, schedule
        self.steps_done = 0
        self.optimizer_state: dict[str, object] | None = None

    def loss(self, batch: dict[str, Tensor]) -> Tensor:
        """The mean over the batch's rows."""
        raise NotImplementedError

    def learners(self) -> tuple[nn.Module, nn.Module]:
        """The backbone and the head, which learn at different rates."""
        raise NotImplementedError

    def _groups(self) -> Iterable[tuple[nn.Module, float]]:
        return zip(self.learners(), (self.settings.lr, self.settings.head_lr), strict=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups = [{"params": list(part.parameters()), "lr": rate} for part, rate in self._groups()]
        optimizer = torch.optim.AdamW(groups, weight_decay=self.settings.weight_decay, fused=True)
        if self.optimizer_state:
            optimizer.load_state_dict(self.optimizer_state)
            self.optimizer_state = None
        return optimizer

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        torch.manual_seed(network_seed(self.schedule.seed, self.steps_done, self.global_rank))
        factor = rate_factor(self.steps_done, self.schedule.steps, self.settings.warmup)
        for group, (_, rate) in zip(self.trainer.optimizers[0].param_groups, self._groups(), strict=True):
            group["lr"] = rate * factor
        # DDP averages over ranks, whose parts differ in size when they do not divide the batch.
        share = len(batch["draws"]) * self.trainer.world_size / self.schedule.batch_size
        return self.loss(batch) * share
