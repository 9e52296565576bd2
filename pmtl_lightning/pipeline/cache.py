"""Decoded photos and features on disk. Runs may share a cache. Past its cap, what was unused longest goes first."""

import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pmtl_lightning.config import Extractor, ImageEncoder, Level
from pmtl_lightning.errors import InputError
from pmtl_lightning.files import link_or_copy, locked, replacing
from pmtl_lightning.graph import Step

ENTRY = re.compile(r"(pixels|features)-[0-9a-f]{32}")  # nothing else in the folder is ever removed
USERS = "users"
# For an estimate. The true figures belong to the weights, and planning does not load them.
USUAL_SIZE, USUAL_WIDTH = 224, 768


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{max(size / 1e6, 0.1):,.1f} MB"


def estimate_bytes(steps: Iterable[Step], rows: int) -> dict[str, int]:
    """What each stage adds to an empty cache."""
    sizes: set[int] = set()
    added = {}
    for step in steps:
        settings, per_row = step.settings, 0
        if isinstance(settings, Level | Extractor):
            trains = isinstance(settings, Level) or settings.fine_tune
            encoder = settings.encoder
            if trains and isinstance(encoder, ImageEncoder) and (size := encoder.size or USUAL_SIZE) not in sizes:
                sizes.add(size)
                per_row += 3 * size * size
            if isinstance(settings, Extractor) or (step.inputs and settings.inherit and settings.ancestors == "cached"):
                per_row += 4 * USUAL_WIDTH
        added[step.name] = rows * per_row
    return added


@dataclass(frozen=True)
class Cache:
    """An entry is a folder of files that never change. `lenders` are other caches, which are only read."""

    path: Path
    cap: float
    lenders: tuple[Path, ...] = ()

    @contextmanager
    def using(self, name: str) -> Iterator[Path]:
        """An entry's folder, which no job removes until the block ends or this process does."""
        from filelock import FileLock

        entry = self.path / name
        with locked(self.path / "lock"):
            if not _in_use(entry):
                for draft in entry.glob(".*.tmp"):  # a killed job's
                    draft.unlink()
            # The time of this folder's last change is that of the entry's last use.
            (entry / USERS).mkdir(parents=True, exist_ok=True)
            user = FileLock(entry / USERS / uuid.uuid4().hex)
            user.acquire()
        try:
            for lent in (file for lender in self.lenders for file in (lender / name).glob("[!.]*.*")):
                if not (entry / lent.name).exists():
                    with replacing(entry / lent.name) as draft:
                        link_or_copy(lent, draft)
            yield entry
        finally:
            user.release()

    def pixel_entries(self) -> list[Path]:
        return [entry for folder in (self.path, *self.lenders) for entry in folder.glob("pixels-*")]

    def make_room(self, needed: int, what: str) -> None:
        if not needed:
            return
        with locked(self.path / "lock"):
            entries = [entry for entry in self.path.iterdir() if ENTRY.fullmatch(entry.name)]
            sizes = {entry: sum(file.stat().st_size for file in entry.glob("[!.]*.*")) for entry in entries}
            times = {entry: max(part.stat().st_mtime for part in (entry, *entry.glob(USERS))) for entry in entries}
            idle = [entry for entry in sorted(entries, key=times.__getitem__) if not _in_use(entry)]
            under_cap, free = self.cap - sum(sizes.values()), shutil.disk_usage(self.path).free
            spare = sum(sizes[entry] for entry in idle)
            if needed > under_cap + spare:
                raise InputError(
                    f"{what} need {gigabytes(needed)}, which would take {self.path} over its cap of "
                    f"{gigabytes(self.cap)}. Raise machine.cache_gb, or lower the encoder's size."
                )
            if needed > free + spare:
                raise InputError(
                    f"{what} need {gigabytes(needed)} in {self.path}, which has {gigabytes(free)} free. "
                    "Put machine.cache on a larger disk, or lower the encoder's size."
                )
            lacking = needed - min(under_cap, free)
            for entry in idle:
                if lacking > 0:
                    shutil.rmtree(entry)
                    lacking -= sizes[entry]


def _in_use(entry: Path) -> bool:
    from filelock import FileLock, Timeout

    for user in entry.glob(f"{USERS}/*"):
        try:
            with FileLock(user, blocking=False):
                pass
        except Timeout:
            return True
        user.unlink(missing_ok=True)
    return False
