"""A run folder. A stage is built in `NAME.partial`, and takes the name `NAME` only when it is whole."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pmtl_lightning.errors import InputError
from pmtl_lightning.files import read_versioned, write_json
from pmtl_lightning.model.folder import RUN_FILE, RUN_FORMAT, UNFINISHED_SUFFIXES

Record = dict[str, Any]

STARTED_FILE = "stage.json"
DONE_FILE = "done.json"
CHECKPOINTS = "*.ckpt"
METRICS_FILE = "metrics.json"
PARTIAL, REPLACED = UNFINISHED_SUFFIXES


def _record(path: Path) -> Record | None:
    return read_versioned(path, RUN_FORMAT) if path.is_file() else None


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def cache(self) -> Path:
        return self.path / "cache"

    def stage(self, name: str) -> Path:
        return self.path / name

    def partial(self, name: str) -> Path:
        return self.path / (name + PARTIAL)

    def choices(self) -> Record:
        """The latest target, and the automatic choices that the first run made."""
        return _record(self.path / RUN_FILE) or {}

    def remember(self, target: str | None, profile: str) -> None:
        target = target or self.choices().get("target")
        write_json(self.path / RUN_FILE, {"format": RUN_FORMAT, "target": target, "profile": profile})

    def finished(self, name: str) -> Record | None:
        """The stage's `stage.json` and its marker as one record, if it has finished."""
        started, done = (_record(self.stage(name) / file) for file in (STARTED_FILE, DONE_FILE))
        return started | done if started and done else None

    def unfinished(self, name: str) -> Record | None:
        return _record(self.partial(name) / STARTED_FILE)

    def has_progress(self, name: str) -> bool:
        return any(self.partial(name).glob(CHECKPOINTS))

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """The operating system holds the lock, so a killed job leaves none behind."""
        from filelock import FileLock, Timeout

        lock = FileLock(self.path / ".locks" / name)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"Another job is building {self.stage(name)}. Wait for it, or use another --out."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def begin(self, name: str, record: Record, *, resume: bool) -> None:
        folder = self.stage(name)
        if folder.exists() and not (folder / STARTED_FILE).exists() and any(folder.iterdir()):
            raise InputError(f"{folder} is in the way, and is not a stage's folder. Move it, or use another --out.")
        if resume:
            # Only checkpoints are whole for certain.
            kept = {STARTED_FILE, *(path.name for path in self.partial(name).glob(CHECKPOINTS))}
            for path in self.partial(name).iterdir():
                if path.name not in kept:
                    (shutil.rmtree if path.is_dir() else Path.unlink)(path)
        else:
            shutil.rmtree(self.partial(name), ignore_errors=True)
            write_json(self.partial(name) / STARTED_FILE, {"format": RUN_FORMAT, **record})

    def finish(self, name: str, marker: Record) -> None:
        folder, partial, replaced = self.stage(name), self.partial(name), self.path / (name + REPLACED)
        write_json(partial / DONE_FILE, {"format": RUN_FORMAT, **marker})
        if folder.exists():
            shutil.rmtree(replaced, ignore_errors=True)
            folder.rename(replaced)
        partial.rename(folder)
        for checkpoint in folder.glob(CHECKPOINTS):
            checkpoint.unlink()
        shutil.rmtree(replaced, ignore_errors=True)
