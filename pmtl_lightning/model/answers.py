"""A prediction for one row, and the columns that it fills."""

from typing import Any, NamedTuple

from pmtl_lightning.config import Ask
from pmtl_lightning.taxonomy import Node, Taxonomy, show


class Answer(NamedTuple):
    """`paths` are the likeliest ones, with their confidences. An unscored row has none.

    `shortfall` says why no node could be safe for a row of this kind.
    """

    id: str
    paths: list[tuple[Node, float]]
    note: str
    safe: Node = ()
    shortfall: str = ""


def columns_of(ask: Ask, taxonomy: Taxonomy) -> dict[str, type]:
    def named(name: str) -> dict[str, type]:
        return {name: str, f"{name}_id": str} if taxonomy.ids else {name: str}

    columns = {"id": str, "category": str, "confidence": float, "note": str} | named("category")
    if ask.min_precision:
        columns |= named("safe_category")
    for place in range(2, ask.top_k + 1):
        columns |= named(f"category_{place}") | {f"confidence_{place}": float}
    return columns


def cells_of(answer: Answer, ask: Ask, taxonomy: Taxonomy) -> list[Any]:
    def named(node: Node) -> list[str]:
        return [show(node), taxonomy.id_of.get(node, "")] if taxonomy.ids else [show(node)]

    paths: list[tuple[Node, float | None]] = [*answer.paths, *[((), None)] * (ask.top_k - len(answer.paths))]
    category, *category_id = named(paths[0][0])
    cells = [answer.id, category, paths[0][1], answer.note, *category_id]
    if ask.min_precision:
        cells += named(answer.safe)
    for path, confidence in paths[1:]:
        cells += [*named(path), confidence]
    return cells
