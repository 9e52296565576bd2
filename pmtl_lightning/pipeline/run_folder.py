"""A run folder. A stage is built in `NAME.partial`, and takes the name `NAME` only when it is whole."""

import shutil
import uuid
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pmtl_lightning.errors import InputError
from pmtl_lightning.files import flush_tree, link_or_copy, locked, read_versioned, write_json
from pmtl_lightning.model.folder import RUN_FILE, RUN_FORMAT, UNFINISHED_SUFFIXES, find_model

Record = dict[str, Any]

STARTED_FILE = "stage.json"
DONE_FILE = "done.json"
CHECKPOINTS = "*.ckpt"
METRICS_FILE = "metrics.json"
REPORT_FILE = "report.html"
CACHE_SETTINGS = {"cache", "cache_gb"}  # kept in run.json, since `update` takes no settings
PARTIAL, REPLACED = UNFINISHED_SUFFIXES


def _record(path: Path) -> Record | None:
    return read_versioned(path, RUN_FORMAT) if path.is_file() else None


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def stage(self, name: str) -> Path:
        return self.path / name

    def partial(self, name: str) -> Path:
        return self.path / (name + PARTIAL)

    def choices(self) -> Record:
        """The latest target, and the automatic choices that the first run made."""
        return _record(self.path / RUN_FILE) or {}

    @property
    def cache(self) -> Path:
        """That of its latest run."""
        return Path(self.choices().get("cache") or self.path / "cache")

    def remember(self, **choices: Any) -> None:
        first = {"format": RUN_FORMAT, "id": uuid.uuid4().hex[:6], "target": None}
        write_json(self.path / RUN_FILE, first | self.choices() | choices)

    def finished(self, name: str) -> Record | None:
        """The stage's `stage.json` and its marker as one record, if it has finished."""
        started, done = (_record(self.stage(name) / file) for file in (STARTED_FILE, DONE_FILE))
        return started | done if started and done else None

    def unfinished(self, name: str) -> Record | None:
        return _record(self.partial(name) / STARTED_FILE)

    def has_progress(self, name: str) -> bool:
        return any(self.partial(name).glob(CHECKPOINTS))

    def lock(self, name: str) -> AbstractContextManager[None]:
        return locked(self.path / ".locks" / name, f"Another job is building {self.stage(name)}. Waiting for it.")

    def _refuse_foreign(self, name: str) -> None:
        folder = self.stage(name)
        if folder.exists() and not (folder / STARTED_FILE).exists() and any(folder.iterdir()):
            raise InputError(f"{folder} is in the way, and is not a stage's folder. Move it, or use another --out.")

    def begin(self, name: str, record: Record, *, resume: bool) -> None:
        self._refuse_foreign(name)
        if resume:
            # Only checkpoints are whole for certain.
            kept = {STARTED_FILE, *(path.name for path in self.partial(name).glob(CHECKPOINTS))}
            for path in self.partial(name).iterdir():
                if path.name not in kept:
                    (shutil.rmtree if path.is_dir() else Path.unlink)(path)
        else:
            shutil.rmtree(self.partial(name), ignore_errors=True)
            write_json(self.partial(name) / STARTED_FILE, {"format": RUN_FORMAT, **record})

    def copy_from(self, lender: RunFolder, name: str) -> None:
        """Files are linked where that can be done, since none is ever changed in place."""
        lent = lender.finished(name) or {}
        self._refuse_foreign(name)
        shutil.rmtree(self.partial(name), ignore_errors=True)
        shutil.copytree(lender.stage(name), self.partial(name), copy_function=link_or_copy)
        if lender.finished(name) != lent:
            raise InputError(f"{lender.stage(name)} was replaced while it was copied. Run the command again.")
        self.finish(name, _record(self.partial(name) / DONE_FILE) or {})

    def finish(self, name: str, marker: Record) -> None:
        folder, partial, replaced = self.stage(name), self.partial(name), self.path / (name + REPLACED)
        flush_tree(partial)
        write_json(partial / DONE_FILE, {"format": RUN_FORMAT, **marker})
        if folder.exists():
            shutil.rmtree(replaced, ignore_errors=True)
            folder.rename(replaced)
        partial.rename(folder)
        for checkpoint in folder.glob(CHECKPOINTS):
            checkpoint.unlink()
        shutil.rmtree(replaced, ignore_errors=True)


def run_of(path: Path, verb: str) -> tuple[RunFolder, str]:
    """The run folder and the stage that `path` means, for a command that needs the training rows."""
    model = find_model(path).resolve()
    run = RunFolder(model.parent)
    record, prepared = run.finished(model.name), run.finished("prepare")
    if not (record and prepared):
        raise InputError(f"`{verb}` needs a run folder, which has the training rows, and {path} is a model alone.")
    if record["inputs"]["prepare"] != prepared["output"]:
        raise InputError(f"The rows in {run.path} have changed since {model.name} was built. Finish that `run` first.")
    return run, model.name
