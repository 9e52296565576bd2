"""What happens between steps: progress, the training curve and checkpoints."""

import math
import pickle
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from pmtl_lightning.errors import InputError
from pmtl_lightning.files import replacing, write_json
from pmtl_lightning.progress import Progress, say
from pmtl_lightning.training.module import StageModule
from pmtl_lightning.training.ranks import Ranks


class Journal(Callback):
    """Counts steps, scores the held-out rows after each epoch, and keeps the checkpoint from which a run resumes.

    Lightning's own checkpoints go through the system's temporary folder, and its loops cannot resume mid-epoch.
    """

    def __init__(
        self,
        name: str,
        module: StageModule,
        checkpoint: Path,
        checkpoint_seconds: float,
        ranks: Ranks,
        held_out_accuracy: Callable[[], float | None],
    ) -> None:
        self.name, self.module, self.ranks, self.held_out_accuracy = name, module, ranks, held_out_accuracy
        self.checkpoint, self.checkpoint_seconds = checkpoint, checkpoint_seconds
        self.curve: list[dict[str, Any]] = []
        self.epoch_loss, self.epoch_steps, self.epoch_seconds = torch.zeros(()), 0, 0.0
        if checkpoint.exists():
            self._restore()
        self.progress = Progress(name, module.schedule.steps, "steps", module.steps_done)
        self.saved = self.ticked = time.monotonic()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.ticked = time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        module = self.module
        module.steps_done += 1
        self.epoch_loss = self.epoch_loss + outputs["loss"].detach()
        self.epoch_steps += 1
        self.epoch_seconds += time.monotonic() - self.ticked
        self.progress.advance()
        epoch, last = module.schedule.epochs_done(module.steps_done), module.steps_done == module.schedule.steps
        if last or epoch > module.schedule.epochs_done(module.steps_done - 1):
            self._end_epoch(epoch)
        if self.ranks.first and (last or time.monotonic() - self.saved >= self.checkpoint_seconds):
            self._save(trainer.optimizers[0])
        self.ticked = time.monotonic()

    def _end_epoch(self, epoch: int) -> None:
        loss = self.ranks.gather([float(self.epoch_loss)])[0] / self.epoch_steps
        if not math.isfinite(loss):
            raise InputError(f"{self.name}: the loss is not finite. Lower its lr and head_lr, and run with --force.")
        if self.ranks.size > 1:  # each rank's BatchNorm has seen its own last batch
            for buffer in self.module.buffers():
                torch.distributed.broadcast(buffer, src=0)
        self.module.eval()
        accuracy = self.held_out_accuracy()
        self.module.train()
        rate = self.epoch_steps * self.module.schedule.batch_size / self.epoch_seconds
        self.curve.append({"epoch": epoch, "loss": loss, "held_out_accuracy": accuracy, "rows_per_second": rate})
        self.write_curve()
        epochs = self.module.schedule.epochs_done(self.module.schedule.steps)
        held_out = "" if accuracy is None else f", held-out accuracy {accuracy:.1%}"
        say(f"{self.name}: epoch {epoch}/{epochs}, loss {loss:.3f}{held_out}, {rate:,.0f} rows/s")
        self.epoch_loss, self.epoch_steps, self.epoch_seconds = torch.zeros(()), 0, 0.0

    def write_curve(self) -> None:
        if self.ranks.first:
            write_json(self.checkpoint.with_suffix(".json"), self.curve)

    def _save(self, optimizer: torch.optim.Optimizer) -> None:
        state = {
            "steps_done": self.module.steps_done,
            "weights": [part.state_dict() for part in self.module.learners()],
            "optimizer": optimizer.state_dict(),
            "curve": self.curve,
            "epoch": (self.epoch_loss, self.epoch_steps, self.epoch_seconds),
        }
        with replacing(self.checkpoint) as draft, draft.open("wb") as file:
            torch.save(state, file)
        self.saved = time.monotonic()

    def _restore(self) -> None:
        try:
            state = torch.load(self.checkpoint, map_location="cpu", weights_only=True)
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
            raise InputError(f"{self.checkpoint} is damaged. Delete it to train {self.name} from its start.") from error
        for part, weights in zip(self.module.learners(), state["weights"], strict=True):
            part.load_state_dict(weights)
        self.module.steps_done, self.module.optimizer_state = state["steps_done"], state["optimizer"]
        self.curve = state["curve"]
        self.epoch_loss, self.epoch_steps, self.epoch_seconds = state["epoch"]
        self.write_curve()
        say(f"{self.name}: resuming at step {self.module.steps_done:,} of {self.module.schedule.steps:,}")


class KeepSigterm(Callback):
    """Puts back the process's own SIGTERM handler. Lightning's exits with status 0, or hangs under DDP."""

    def __init__(self) -> None:
        self.handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self.handler)
