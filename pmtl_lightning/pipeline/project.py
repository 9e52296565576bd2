"""`init` and `check`: meeting a table for the first time."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from pmtl_lightning.catalog.products import STANDARD
from pmtl_lightning.catalog.proposal import propose
from pmtl_lightning.catalog.storage import located
from pmtl_lightning.catalog.survey import Survey, survey, training_products
from pmtl_lightning.config import Columns
from pmtl_lightning.errors import InputError
from pmtl_lightning.files import replacing
from pmtl_lightning.pipeline.job import Job
from pmtl_lightning.recipes import PROJECT_FILE

HEADING = "# Which column of the table holds what. `run`, `plan` and `check` read this file when they start here.\n"


def init(table: str | PathLike[str], *, force: bool = False) -> Columns:
    """Write `pmtl.yaml` with a proposed mapping of the table's columns."""
    columns, opened = propose(located(table))
    # A role that was not found keeps its standard name, so that the model also reads tables that do have it.
    mapping = {role: _simplest(names) for role, names in columns.model_dump().items() if names}
    text = HEADING + yaml.safe_dump(
        {"data": {"table": str(table), "columns": mapping}}, sort_keys=False, allow_unicode=True
    )
    text += "".join(f"    # {role}:\n" for role in Columns.model_fields if role not in mapping)
    if PROJECT_FILE.exists() and not force and PROJECT_FILE.read_bytes() != text.encode():
        raise InputError(f"{PROJECT_FILE} exists already. Add --force to replace it.")
    with replacing(PROJECT_FILE) as draft:
        draft.write_bytes(text.encode())
    lacking = [
        role
        for role, found in (("category", columns.category), ("title or image", columns.title or columns.image))
        if not found
    ]
    if lacking:
        raise InputError(
            f"No column looks like the {' or the '.join(lacking)}. Name it in {PROJECT_FILE}, which holds the rest of "
            f"the mapping. The table's columns are: {', '.join(filter(None, opened.header))}."
        )
    return columns


def _simplest(names: Any) -> Any:
    return names[0] if isinstance(names, list) and len(names) == 1 else names


def check(
    table: str | PathLike[str], configs: Sequence[str | Path] = (), settings: Mapping[str, Any] | None = None
) -> tuple[Survey, Columns | None]:
    """Survey a table. One that has neither a mapping nor the standard columns is read as `init` would propose."""
    config = Job.of(data=table, configs=configs, settings=settings).config
    data, proposed = config.data, None
    if data.columns == STANDARD and not data.layout:
        try:
            training_products(data)
        except InputError:
            proposed = propose(located(table))[0]
            if not (proposed.category and (proposed.title or proposed.image)):
                raise
            data = data.model_copy(update={"columns": proposed})
    return survey(data, config.seed), proposed
