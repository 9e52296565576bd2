"""`search`: hits as they come, or their metrics, with a contact sheet on the way."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pmtl_lightning.errors import InputError
from pmtl_lightning.pages import require_page_name

if TYPE_CHECKING:
    from pmtl_lightning.search.index import Index


def searched(index: Index, score: bool, sheet: str | PathLike[str] | None, query: Mapping[str, Any]) -> Any:
    from pmtl_lightning.search import scoring
    from pmtl_lightning.search.sheet import with_sheet

    if sheet:
        require_page_name(Path(sheet))
    if score and query.get("queries") is None:
        raise InputError("--score goes with --queries.")
    answers = index.answer(**query, strict=score)
    if sheet:
        answers = replace(answers, stream=with_sheet(index, answers, Path(sheet)))
    return scoring.score(index, answers) if score else map(index.described, answers.stream)
