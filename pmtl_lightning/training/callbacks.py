"""What happens between steps: progress, the training curve and checkpoints."""

import math
import signal
import statistics
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from pmtl_lightning.errors import InputError
from pmtl_lightning.files import write_json
from pmtl_lightning.progress import Progress, say
from pmtl_lightning.training.checkpoints import Checkpoints
from pmtl_lightning.training.module import StageModule
from pmtl_lightning.training.ranks import Ranks
from pmtl_lightning.training.tracking import Tracker

POINTS_IN_A_CURVE = 100


@dataclass
class _Tally:
    """This rank's loss and time since the last point of a curve."""

    loss: Any = 0.0  # it stays on its device, since reading it would make the GPU wait
    steps: int = 0
    seconds: float = 0.0


class Logbook(Callback):
    """Counts steps, scores the held-out rows after each epoch, and keeps the checkpoints from which a run resumes."""

    def __init__(
        self,
        name: str,
        module: StageModule,
        checkpoint: Path,
        checkpoint_seconds: float,
        ranks: Ranks,
        tracker: Tracker,
        held_out_accuracy: Callable[[], float | None],
    ) -> None:
        self.name, self.module, self.ranks, self.held_out_accuracy = name, module, ranks, held_out_accuracy
        self.checkpoints, self.checkpoint_seconds = Checkpoints(checkpoint), checkpoint_seconds
        self.tracker = tracker.under("train")
        tracker.curves()
        self.curves: dict[str, list[dict[str, Any]]] = {"epochs": [], "steps": []}
        self.tallies = {"epochs": _Tally(), "steps": _Tally()}
        self.started, self.seconds_before = time.monotonic(), 0.0  # before: in attempts that were cut off
        if path := ranks.on_first(self.checkpoints.last_good):
            self._restore(Checkpoints.load(path))
        self.progress = Progress(name, module.schedule.steps, "steps", module.steps_done)
        self.saved = self.ticked = time.monotonic()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.ticked = time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        module, schedule = self.module, self.module.schedule
        module.steps_done += 1
        epoch, last = schedule.epochs_done(module.steps_done), module.steps_done == schedule.steps
        ends_epoch = last or epoch > schedule.epochs_done(module.steps_done - 1)
        makes_point = module.steps_done % math.ceil(schedule.steps / POINTS_IN_A_CURVE) == 0
        if makes_point or ends_epoch:
            outputs["loss"].item()  # the wait for a GPU belongs to these steps' time
        for tally in self.tallies.values():
            tally.loss += outputs["loss"].detach()
            tally.steps += 1
            tally.seconds += time.monotonic() - self.ticked
        self.progress.advance()
        if makes_point:
            self.tracker.log(self._point("steps") | {"lr": trainer.optimizers[0].param_groups[0]["lr"]})
        if ends_epoch:
            self._end_epoch(epoch)
        if self.ranks.first and (last or time.monotonic() - self.saved >= self.checkpoint_seconds):
            self._save(trainer.optimizers[0])
        self.ticked = time.monotonic()

    def _point(self, curve: str) -> dict[str, Any]:
        tally, self.tallies[curve] = self.tallies[curve], _Tally()
        loss = statistics.fmean(self.ranks.gather([float(tally.loss) / tally.steps]))
        if not math.isfinite(loss):
            raise InputError(f"{self.name}: the loss is not finite. Lower its lr and head_lr, and run with --force.")
        rate = tally.steps * self.module.schedule.batch_size / tally.seconds
        self.curves[curve].append({"step": self.module.steps_done, "loss": loss, "rows_per_second": rate})
        return self.curves[curve][-1]

    def _end_epoch(self, epoch: int) -> None:
        point = self._point("epochs")
        if self.ranks.size > 1:  # each rank's BatchNorm has seen its own last batch
            for buffer in self.module.buffers():
                torch.distributed.broadcast(buffer, src=0)
        self.module.eval()
        accuracy = self.held_out_accuracy()
        self.module.train()
        point.update(epoch=epoch, held_out_accuracy=accuracy)
        self.tracker.log({key: point[key] for key in ("step", "epoch", "held_out_accuracy")})
        self._write_curves()
        epochs = self.module.schedule.epochs_done(self.module.schedule.steps)
        held_out = "" if accuracy is None else f", held-out accuracy {accuracy:.1%}"
        rate = point["rows_per_second"]
        say(f"{self.name}: epoch {epoch}/{epochs}, loss {point['loss']:.3f}{held_out}, {rate:,.0f} rows/s")

    def _write_curves(self) -> None:
        if self.ranks.first:
            write_json(self.checkpoints.newer.with_suffix(".steps.json"), self.curves["steps"])
            write_json(self.checkpoints.newer.with_suffix(".json"), self.curves["epochs"])

    def _save(self, optimizer: torch.optim.Optimizer) -> None:
        state = {
            "steps_done": self.module.steps_done,
            "weights": [part.state_dict() for part in self.module.learners()],
            "optimizer": optimizer.state_dict(),
            "seconds": self.seconds_before + time.monotonic() - self.started,
            "curves": self.curves,
            "tallies": {curve: (float(own.loss), own.steps, own.seconds) for curve, own in self.tallies.items()},
        }
        self.checkpoints.save(state)
        self.saved = time.monotonic()

    def _restore(self, state: dict[str, Any]) -> None:
        for part, weights in zip(self.module.learners(), state["weights"], strict=True):
            part.load_state_dict(weights)
        self.module.steps_done, self.module.optimizer_state = state["steps_done"], state["optimizer"]
        self.curves, self.tallies = state["curves"], {curve: _Tally(*own) for curve, own in state["tallies"].items()}
        self.seconds_before = state["seconds"]
        self._write_curves()
        say(f"{self.name}: resuming at step {self.module.steps_done:,} of {self.module.schedule.steps:,}")


class KeepSigterm(Callback):
    """Puts back the process's own SIGTERM handler. Lightning's exits with status 0, or hangs under DDP."""

    def __init__(self) -> None:
        self.handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self.handler)
