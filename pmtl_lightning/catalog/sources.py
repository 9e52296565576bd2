"""The files that a catalog was read from, so that a later command can tell quickly that none has changed."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pmtl_lightning.catalog import storage
from pmtl_lightning.catalog.layouts import open_data_set
from pmtl_lightning.catalog.tables import visible_folders
from pmtl_lightning.config import URL, Data
from pmtl_lightning.threads import in_threads


def _stamp(path: str) -> str:
    if URL.match(path):
        return storage.stamp(path)
    try:
        status = os.stat(path)  # noqa: PTH116 - a Path for each photo would double the time
    except OSError, ValueError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@dataclass
class Sources:
    """A changed stamp proves nothing: it only means that the content has to be read and compared."""

    stamps: dict[str, str] = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)
    converted: dict[str, str] = field(default_factory=dict)  # by the photo's digest

    @classmethod
    def of_table(cls, data: Data) -> Self:
        sources = cls()
        sources.watch(str(path) for path in (data.table, data.taxonomy) if path)
        if data.table and data.columns.labels_file:
            sources.watch([str(storage.joined(storage.parent(data.table), data.columns.labels_file))])
        if data.table and data.layout:
            sources.watch(map(str, open_data_set(data.layout, Path(data.table)).files))
        elif isinstance(data.table, Path) and data.table.is_dir():
            for folder, names in visible_folders(data.table):
                sources.watch(str(folder / name) for name in ("", *names))
        return sources

    def watch(self, paths: Iterable[str]) -> None:
        """Call this before reading the files, so that a write during the read shows later."""
        self.stamps.update((path, _stamp(path)) for path in paths)

    def unchanged(self) -> bool:
        remote = any(map(URL.match, self.stamps))
        now = in_threads(_stamp, self.stamps, remote=True) if remote else map(_stamp, self.stamps)
        if any(stamp != then for stamp, then in zip(now, self.stamps.values(), strict=True)):
            return False
        if not self.unreadable:
            return True
        from pmtl_lightning.catalog.images import first_readable

        # A read that failed may have been a passing fault of the storage.
        photos = [storage.Remote(photo) if URL.match(photo) else photo for photo in self.unreadable]
        return first_readable(photos, size=1).pixels is None
