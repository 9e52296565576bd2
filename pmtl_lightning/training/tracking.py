"""Runs in W&B. wandb is imported only once the user has turned it on."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pmtl_lightning.config import Wandb
from pmtl_lightning.progress import say

SECONDS_TO_CONNECT = 30
SECONDS_TO_FINISH = 120

_unreachable: list[str] = []  # asked once, so that each stage does not wait for the same timeout


def sweep_trial() -> str | None:
    """The id of the one run that a sweep's agent allows this process."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


@dataclass(frozen=True)
class Tracker:
    """With no `run`, as when W&B is off and on every rank but the first, it does nothing."""

    run: Any = None
    prefix: str = ""

    def under(self, name: str) -> "Tracker":
        return Tracker(self.run, f"{self.prefix}{name}/")

    def curves(self) -> None:
        """Plot by our own step. W&B's only rises, and a resumed stage repeats the steps since its checkpoint."""
        if self.run:
            self.run.define_metric(f"{self.prefix}train/*", step_metric=f"{self.prefix}train/step")

    def log(self, values: Mapping[str, Any]) -> None:
        if self.run:
            self.run.log({self.prefix + key: value for key, value in values.items() if value is not None})

    def table(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        if self.run and rows:
            import wandb

            self.log({name: wandb.Table(columns=[*rows[0]], data=[[*row.values()] for row in rows])})


@contextmanager
def tracked_run(settings: Wandb, folder: Path, **identity: Any) -> Iterator[Tracker]:
    """`identity` are arguments of `wandb.init`. A run whose `id` exists goes on."""
    if settings.mode == "none":
        yield Tracker()
        return
    run = _start(settings, folder, identity)
    try:
        yield Tracker(run)
    except BaseException as error:
        if isinstance(error, SystemExit) and not sweep_trial():  # an agent would queue a trial that it stopped itself
            run.mark_preempting()
        run.finish(exit_code=1)
        raise
    run.finish()


def _start(settings: Wandb, folder: Path, identity: dict[str, Any]) -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    def init(mode: Any) -> Any:
        # The console can show titles and file names, and the working directory's code and diff are not ours to send.
        options = wandb.Settings(console="off", save_code=False, disable_git=True, silent=True)
        options.init_timeout = SECONDS_TO_CONNECT
        options.finish_timeout = 0 if "weights" in settings.upload else SECONDS_TO_FINISH  # 0 waits for the upload
        return wandb.init(
            mode=mode,
            dir=folder,
            project=settings.project or os.environ.get("WANDB_PROJECT") or "pmtl-stage",
            entity=settings.entity,
            tags=settings.tags or None,
            resume="allow" if mode == "online" else None,
            reinit="create_new",  # a Python caller may have a run of its own
            settings=options,
            **identity,
        )

    folder.mkdir(parents=True, exist_ok=True)
    if (asked := os.environ.get("WANDB_MODE")) == "disabled":
        return init(asked)
    if settings.mode == "online" and asked not in ("offline", "dryrun") and not _unreachable:
        try:
            if wandb.login(prompt=False, verify=False):
                run = init("online")
                say(f"W&B: {run.url}")
                return run
            _unreachable.append("W&B has no key. ")
        except wandb.Error as error:
            _unreachable.append(f"W&B could not be reached ({str(error).splitlines()[0]}). ")
    _say_offline(folder)
    return init("offline")


@cache
def _say_offline(folder: Path) -> None:
    say(f"{''.join(_unreachable)}Tracking offline. To upload: wandb sync {folder}/wandb/offline-run-*")
