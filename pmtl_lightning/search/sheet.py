"""A contact sheet: queries and their hits, as one page."""

from collections.abc import Iterable
from pathlib import Path

from pmtl_lightning.catalog.images import thumbnail
from pmtl_lightning.pages import write_page
from pmtl_lightning.search.index import Answer, Answers, Index
from pmtl_lightning.taxonomy import Node, node_key

MOST_QUERIES, MOST_HITS = 200, 20


def _figures(index: Index, answer: Answer, shows_photo: bool) -> list[tuple[bytes, str, str, Node, str]]:
    query, gallery = answer.query, index.gallery
    footer = answer.note or ("" if query.id == query.title else query.id)
    figures = [(thumbnail(query.photos if shows_photo else ()), query.texts()[0], footer, query.label, "")]
    for row, score in answer.hits[:MOST_HITS]:
        own, title, category = (gallery.column(name, [row])[0] for name in ("id", "title", "category"))
        same = bool(query.label) and node_key(query.label) == node_key(tuple(category))
        figures.append((gallery.thumbnail(row), title, f"{own} · {score:.3f}", category, "same" * same))
    return figures


def with_sheet(index: Index, answers: Answers, path: Path) -> Iterable[Answer]:
    """The answers as they come. The sheet is written once the last has passed."""
    lines, count = [], 0
    for count, answer in enumerate(answers.stream, 1):
        if count <= MOST_QUERIES:
            lines.append(_figures(index, answer, answers.by == "image"))
        yield answer
    write_page(path, "sheet.html", lines=lines, queries=count)
