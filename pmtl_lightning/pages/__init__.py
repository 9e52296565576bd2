"""HTML pages: each is one file that loads nothing, and users' text in it is escaped."""

import base64
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pmtl_lightning.errors import InputError
from pmtl_lightning.files import replacing
from pmtl_lightning.taxonomy import show

if TYPE_CHECKING:
    from jinja2 import Environment


def _percent(share: float | None, digits: int = 1) -> str:
    return "-" if share is None else f"{100 * share:.{digits}f}%"


@cache
def _templates() -> Environment:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    options: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "undefined": StrictUndefined}
    environment = Environment(loader=PackageLoader(__name__, "."), autoescape=True, **options)
    environment.filters |= {
        "percent": _percent,
        "number": "{:,}".format,
        "path": show,
        "jpeg": lambda photo: f"data:image/jpeg;base64,{base64.b64encode(photo).decode()}",
    }
    return environment


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)


def require_page_name(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"Cannot write {path}: name a file that ends in .html.")


def write_page(path: Path, template: str, **values: Any) -> None:
    with replacing(path) as draft:
        draft.write_text(render(template, **values), "utf-8", "backslashreplace")
