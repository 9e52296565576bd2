"""Files in object storage or on a web server, through fsspec. Credentials come from fsspec's own environment."""

import atexit
import os
import posixpath
import re
import shutil
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from pmtl_lightning.config import URL, Location
from pmtl_lightning.errors import InputError

ATTEMPTS = 5
FIRST_PAUSE_SECONDS = 0.5
# What each kind of store calls the fields that change with a file's content.
VERSION_FIELDS = ("ETag", "etag", "generation", "LastModified", "last_modified", "Last-Modified", "mtime", "created")

_downloads: list[str] = []


class Remote(str):
    """A URL that may be fetched, since the user named it or a root above it. Any other stays a plain string."""


def located(name: str | os.PathLike[str]) -> Location:
    return name if isinstance(name, str) and URL.match(name) else Path(name)


def parent(location: Location) -> Location:
    return location.absolute().parent if isinstance(location, Path) else posixpath.dirname(location.rstrip("/"))


def joined(folder: Location, name: str) -> Location:
    return folder / name if isinstance(folder, Path) else f"{folder}/{name}"


def allowed(url: str, root: str | None) -> str:
    """The URL as `Remote` if it lies under the root. `..` could climb out, and `::` chains another store in fsspec."""
    if not root or not url.startswith(top := root.rstrip("/") + "/"):
        return url
    below = unquote(unquote(url.removeprefix(top)))
    return url if "::" in below or ".." in re.split(r"[/\\?#;]", below) else Remote(url)


async def _refuse_redirect(response: Any) -> None:
    """Its body would be taken for the file."""
    if 300 <= response.status < 400:
        raise FileNotFoundError(response.url)


def _store(url: str) -> Any:
    import fsspec

    protocol = url.partition("://")[0]
    # A redirect could lead out of the root. A cached listing would hide a change.
    web = {"allow_redirects": False, "client_kwargs": {"raise_for_status": _refuse_redirect}}
    options = web if protocol in ("http", "https") else {"use_listings_cache": False}
    try:
        return fsspec.filesystem(protocol, **options)
    except (ImportError, ValueError) as error:
        raise InputError(f"{protocol}:// cannot be read here: {error}.") from None


def _asking[T](url: str, request: Callable[[Any], T]) -> T:
    """A missing or forbidden file raises at once. Any other failure is tried again, and then ends the job."""
    from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_random_exponential

    def passing(error: BaseException) -> bool:
        # fsspec's web store reports every failed request as a missing file, with the real fault as its cause.
        if isinstance(error, FileNotFoundError) and url.startswith("http") and error.__cause__:
            error = error.__cause__
        answered = isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError)
        return isinstance(error, Exception) and not answered and getattr(error, "status", 0) not in (403, 404, 410)

    store, pause = _store(url), wait_random_exponential(FIRST_PAUSE_SECONDS)
    retrying = Retrying(stop=stop_after_attempt(ATTEMPTS), wait=pause, retry=retry_if_exception(passing), reraise=True)
    try:
        return retrying(request, store)
    except Exception as error:
        if not passing(error):
            raise
        raise ConnectionError(f"{url} could not be read in {ATTEMPTS} attempts: {error.__cause__ or error}") from error


def read(url: Remote, most_bytes: int) -> bytes:
    def request(store: Any) -> bytes:
        content = bytearray()
        with store.open(url, "rb", cache_type="none") as file:
            while len(content) < most_bytes and (block := file.read(most_bytes - len(content))):
                content += block
        return bytes(content)

    try:
        return _asking(url, request)
    except Exception as error:
        if isinstance(error, PermissionError):
            _check_credentials(url)
        elif getattr(error.__cause__ or error, "status", 0) == 403:
            raise PermissionError(url) from error
        raise


def _check_credentials(url: str) -> None:
    """S3 forbids a request with bad or expired credentials too, and only the answer to a GET says so."""
    try:
        _asking(url, lambda store: store.cat_file(url, 0, 1))
    except PermissionError as error:
        if getattr(error.__cause__, "response", {}).get("Error", {}).get("Code") not in (None, "AccessDenied", "403"):
            raise ConnectionError(f"The store refuses these credentials for {url}: {error}") from error


def stamp(url: str) -> str:
    """Changes with the file or the folder. Where the store tells no version, it changes every time."""

    def request(store: Any) -> str:
        found = store.info(url)
        files = store.find(url, detail=True).values() if found["type"] == "directory" else [found]
        versions = [[file.get("size"), *(file[key] for key in VERSION_FIELDS if key in file)] for file in files]
        return str(versions) if all(len(version) > 1 for version in versions) else os.urandom(8).hex()

    try:
        return _asking(url, request)
    except FileNotFoundError, PermissionError:
        return ""


def is_file(name: str) -> bool:
    return bool(stamp(name)) if isinstance(name, Remote) else os.path.isfile(name)  # noqa: PTH113 - Path's can raise


def local_copy(location: Location) -> Path:
    """A table is read several times, so one in storage is downloaded, once for each process and version."""
    if isinstance(location, Path):
        return location
    if not (version := stamp(location)):
        raise InputError(
            f"{location} does not exist, or redirects to another URL, or these credentials may not read it."
        )
    return _downloaded(location.rstrip("/"), version)


@atexit.register
def remove_downloads() -> None:
    while _downloads:
        shutil.rmtree(_downloads.pop(), ignore_errors=True)


@cache
def _downloaded(url: str, version: str) -> Path:
    _downloads.append(scratch := tempfile.mkdtemp(prefix="pmtl-stage-"))
    copy = Path(scratch, Path(urlsplit(url).path).name or "table")

    def request(store: Any) -> None:
        if store.info(url)["type"] != "directory":
            return store.get_file(url, str(copy))
        top = store.info(url)["name"].rstrip("/") + "/"
        copy.mkdir(exist_ok=True)
        for part in store.find(url):
            if part.endswith(".parquet") and ".." not in (name := Path(part.removeprefix(top).lstrip("/"))).parts:
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                store.get_file(part, str(copy / name))

    _asking(url, request)
    if copy.is_dir() and not any(copy.iterdir()):
        raise InputError(f"{url} holds no Parquet file. In storage, a catalog is a table or a folder of Parquet files.")
    return copy
