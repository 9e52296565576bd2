"""The LightningModule that every trained stage extends with its own loss."""

import math
from collections.abc import Callable, Iterable
from functools import partial

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from pmtl_lightning.config import Trained
from pmtl_lightning.training.batches import Schedule, network_seed

DROPS = (0.3, 0.6, 0.9)
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": partial(torch.optim.AdamW, fused=True),
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "adagrad": torch.optim.Adagrad,
}


def rate_factor(step: int, steps: int, settings: Trained) -> float:
    """A linear warm-up, and then half a cosine, BiT's three tenfold drops, or no decay."""
    rising = math.ceil(settings.warmup * steps)
    if step < rising:
        return (step + 1) / rising
    if settings.decay == "cosine":
        return (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2
    return 0.1 ** sum(step >= round(drop * steps) for drop in DROPS) if settings.decay == "steps" else 1


class StageModule(LightningModule):
    """A step depends only on the weights, the optimiser and `steps_done`, so those are all that a checkpoint holds."""

    has_idle_weights = False  # some that a step may leave unused, which DDP has to look for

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
        optimizer = OPTIMIZERS[self.settings.optimizer](groups, weight_decay=self.settings.weight_decay)
        if self.optimizer_state:
            optimizer.load_state_dict(self.optimizer_state)
            self.optimizer_state = None
        return optimizer

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        torch.manual_seed(network_seed(self.schedule.seed, self.steps_done, self.global_rank))
        factor = rate_factor(self.steps_done, self.schedule.steps, self.settings)
        for group, (_, rate) in zip(self.trainer.optimizers[0].param_groups, self._groups(), strict=True):
            group["lr"] = rate * factor
        return self.loss(batch) * batch["weight"]
