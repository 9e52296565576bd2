"""Atomic writes, JSON files and content digests."""

import errno
import json
import os
import shutil
import traceback
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import xxhash
from safetensors import SafetensorError

from pmtl_lightning.errors import InputError
from pmtl_lightning.progress import say


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary sibling that takes the place of `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}.tmp")  # process ids repeat from node to node
    try:
        yield draft
        _flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def is_vacant(folder: Path) -> bool:
    """It is missing, or holds nothing but the drafts of a `filling` that was killed."""
    return not folder.exists() or (folder.is_dir() and all(own.match(".*.tmp") for own in folder.iterdir()))


@contextmanager
def filling(folder: Path, last: str) -> Iterator[Path]:
    """Yield a temporary folder whose content replaces that of `folder` only if the block succeeds.

    An empty `folder` may be a mount or the working directory, so it stays, and gets the file named `last` last.
    """
    token, inside = uuid.uuid4().hex[:12], folder.is_dir() and is_vacant(folder)
    draft = folder / f".{token}.tmp" if inside else folder.with_name(f".{folder.name}.{token}.tmp")
    try:
        draft.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"Cannot write {folder}: {error.strerror}.") from None
    try:
        with naming_a_full_disk(folder):
            yield draft
        if inside:
            for part in sorted(draft.iterdir(), key=lambda part: part.name == last):
                part.rename(folder / part.name)
        else:
            old = folder.rename(draft.with_suffix(".old")) if folder.exists() else draft
            draft.rename(folder)
            shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def locked(path: Path, while_waiting: str = "") -> Iterator[None]:
    """The operating system holds the lock, so a killed job leaves none behind."""
    from filelock import FileLock, Timeout

    lock = FileLock(path)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        if while_waiting:
            say(while_waiting)
        lock.acquire(poll_interval=0.5)
    try:
        yield
    finally:
        lock.release()


@contextmanager
def naming_a_full_disk(folder: Path) -> Iterator[None]:
    """torch, safetensors and Arrow each wrap this fault in an error of their own, which keeps the system's words."""
    try:
        yield
    except Exception as error:
        told = "".join(traceback.format_exception(error))
        for cause in map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)):
            if cause in told and not isinstance(error, InputError):
                raise OSError(
                    f"Writing to {folder} or its cache failed: {cause}. The finished stages and the last checkpoint "
                    "are whole. Free some space, and run the same command again."
                ) from error
        raise


@contextmanager
def reading_stored(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, SafetensorError, RuntimeError, KeyError, ValueError, BadZipFile) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from error


def flush_tree(folder: Path) -> None:
    """Before a marker or a manifest points at these files, since a power cut could keep it and lose them."""
    for file in filter(Path.is_file, folder.rglob("*")):
        _flush(file)


def _flush(path: Path) -> None:
    with path.open("rb" if os.name == "posix" else "rb+") as written:
        os.fsync(written.fileno())


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """For files that never change once written. Some file systems have no hard links."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from error


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    record: dict[str, Any] = read_json(path)
    if record.get("format") != version:
        raise InputError(
            f"{path} has format {record.get('format')}, and this pmtl-stage reads format {version}. Upgrade pmtl-stage."
        )
    return record


def digest(value: Any) -> str:
    """The digest of a JSON value."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def digest_files(*paths: Path) -> str:
    state = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                state.update(block)
    return state.hexdigest()


def copy_files(source: Path, files: Iterable[Path], target: Path, copy: Callable[[Path, Path], Any]) -> None:
    for file in files:
        (target / file).parent.mkdir(parents=True, exist_ok=True)
        copy(source / file, target / file)
