"""Runs in W&B. wandb is imported only once the user has turned it on."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pmtl_lightning.config import Wandb
from pmtl_lightning.errors import first_line
from pmtl_lightning.progress import say

SECONDS_TO_CONNECT = 30
SECONDS_TO_FINISH = 60
SECONDS_FOR_WEIGHTS = 3600

_unreachable: list[str] = []  # asked once, so that each stage does not wait for the same timeout


def sweep_trial() -> str | None:
    """The id of the one run that a sweep's agent allows this process."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


@contextmanager
def _surviving() -> Iterator[None]:
    """wandb's service can die, and its errors share no base class. The figures are in local files anyway."""
    try:
        yield
    except Exception as error:
        _say_once(f"W&B failed, and some records will be missing there ({first_line(error)}). Going on.")


_say_once = cache(say)


@dataclass(frozen=True)
class Tracker:
    """With no `run`, as when W&B is off and on every rank but the first, it does nothing."""

    run: Any = None
    prefix: str = ""

    def under(self, name: str) -> Tracker:
        return Tracker(self.run, f"{self.prefix}{name}/")

    @_surviving()
    def curves(self) -> None:
        """Plot by our own step. W&B's only rises, and a resumed stage repeats the steps since its checkpoint."""
        if self.run:
            self.run.define_metric(f"{self.prefix}train/*", step_metric=f"{self.prefix}train/step")

    @_surviving()
    def log(self, values: Mapping[str, Any]) -> None:
        if self.run:
            self.run.log({self.prefix + key: value for key, value in values.items() if value is not None})

    def attempt(self, work: Callable[[], object], seconds: float = SECONDS_TO_CONNECT) -> None:
        """For calls that wait for W&B's server, whose faults must neither stop a job nor hold its GPUs."""

        thread = threading.Thread(target=_surviving()(work), daemon=True)
        thread.start()
        thread.join(seconds)

    @_surviving()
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
    run = None
    with _surviving():
        run = _start(settings, folder, identity)
    failure: BaseException | None = None
    try:
        yield Tracker(run)
    except BaseException as error:
        failure = error
        raise
    finally:
        with _surviving():
            # A sweep's agent would queue again a trial that it stopped itself.
            if run and isinstance(failure, SystemExit) and not sweep_trial():
                run.mark_preempting()
            if run:
                run.finish(exit_code=int(failure is not None))


def _start(settings: Wandb, folder: Path, identity: dict[str, Any]) -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    def init(mode: Any) -> Any:
        # The console can show titles and file names, and the working directory's code and diff are not ours to send.
        options = wandb.Settings(console="off", save_code=False, disable_git=True, silent=True)
        options.init_timeout = SECONDS_TO_CONNECT
        options.finish_timeout = SECONDS_FOR_WEIGHTS if "weights" in settings.upload else SECONDS_TO_FINISH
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
            if wandb.run or wandb.login(prompt=False, verify=False):  # beside a run, `login` always says no
                run = init("online")
                say(f"W&B: {run.url}")
                return run
            _unreachable.append("W&B has no key. ")
        except Exception as error:
            _unreachable.append(f"W&B refused or did not answer ({first_line(error)}). ")
            # The failed run keeps its id until wandb's service ends, which would end a caller's own run too.
            if not wandb.run:
                wandb.teardown()
            elif "id" in identity:
                identity["id"] += "-offline"
    _say_once(f"{''.join(_unreachable)}Tracking offline. To upload: wandb sync {folder}/wandb/offline-run-*")
    return init("offline")
