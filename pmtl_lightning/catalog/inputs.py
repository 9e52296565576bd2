"""Products from whatever a caller has: a table's path or URL, a DataFrame, or a list of dicts."""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any

from pmtl_lightning.catalog.products import ProductReader, open_products
from pmtl_lightning.catalog.storage import located
from pmtl_lightning.catalog.tables import table_of_records
from pmtl_lightning.config import Columns

if TYPE_CHECKING:
    import pandas as pd

type Rows = str | PathLike[str] | pd.DataFrame | Iterable[Mapping[str, Any]]


def read_rows(
    rows: Rows, columns: Columns, *, labels: bool | None, root: str | None, content: bool = True
) -> ProductReader | None:
    """None for an empty list, which has no columns to complain of."""
    if isinstance(rows, str | PathLike):
        table = open_products(located(rows), columns)
    elif records := _records(rows):
        table = table_of_records(records)
    else:
        return None
    return ProductReader(table, columns, labels=labels, root=root, content=content)


def _records(rows: pd.DataFrame | Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    import numpy as np
    import pandas as pd

    if isinstance(rows, pd.DataFrame):
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    records = list(rows)
    if not all(isinstance(record, Mapping) for record in records):
        raise TypeError("Rows are a DataFrame, a table's path, or a list of dicts such as [{'image': 'shoe.jpg'}].")
    # pandas holds a list in a cell as an array.
    return [
        {key: cell.tolist() if isinstance(cell, np.ndarray) else cell for key, cell in row.items()} for row in records
    ]
