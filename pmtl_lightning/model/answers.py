"""A prediction for one row, and the columns that it fills."""

from typing import Any, NamedTuple

from pmtl_lightning.config import Ask
from pmtl_lightning.taxonomy import Node, Taxonomy, show

NO_PATH: tuple[Node, None] = (), None


class Answer(NamedTuple):
    """`paths` are the likeliest ones, with their confidences. An unscored row has none.

    `shortfall` says why no node could be safe for a row of this kind.
    """

    id: str
    paths: list[tuple[Node, float]]
    note: str
    safe: Node = ()
    shortfall: str = ""


def named(column: str, node: Node, taxonomy: Taxonomy) -> dict[str, Any]:
    """The node's path, and its id where the taxonomy has ids."""
    return {column: show(node)} | ({f"{column}_id": taxonomy.id_of.get(node, "")} if taxonomy.ids else {})


def columns_of(ask: Ask, taxonomy: Taxonomy) -> dict[str, type]:
    def texts(column: str) -> dict[str, type]:
        return dict.fromkeys(named(column, (), taxonomy), str)

    columns = {"id": str, "category": str, "confidence": float, "note": str} | texts("category")
    if ask.min_precision:
        columns |= texts("safe_category")
    for place in range(2, ask.top_k + 1):
        columns |= texts(f"category_{place}") | {f"confidence_{place}": float}
    return columns


def cells_of(answer: Answer, ask: Ask, taxonomy: Taxonomy) -> list[Any]:
    path, confidence = answer.paths[0] if answer.paths else NO_PATH
    cells = [answer.id, show(path), confidence, answer.note]
    if taxonomy.ids:
        cells.append(taxonomy.id_of.get(path, ""))
    if ask.min_precision:
        cells += named("safe_category", answer.safe, taxonomy).values()
    for place in range(1, ask.top_k):
        path, confidence = answer.paths[place] if place < len(answer.paths) else NO_PATH
        cells += [*named("category", path, taxonomy).values(), confidence]
    return cells
