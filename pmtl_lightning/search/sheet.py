"""A contact sheet: queries and their hits, as one HTML file that loads nothing."""

import base64
from collections.abc import Iterable
from html import escape
from pathlib import Path

from pmtl_lightning.catalog.images import THUMBNAIL_SIZE, as_jpeg, first_readable
from pmtl_lightning.files import replacing
from pmtl_lightning.search.index import Answer, Answers, Index
from pmtl_lightning.taxonomy import Node, node_key, show

MOST_QUERIES, MOST_HITS = 200, 20
HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">
<title>Search results</title>
<style>
body { font: 12px/1.3 system-ui, sans-serif; margin: 24px; color: #1c1c1c; background: #fff }
h1 { font-size: 20px; margin: 0 }
section { display: flex; gap: 8px; padding: 10px 0; border-top: 1px solid #ddd; overflow-x: auto }
figure { flex: 0 0 108px; margin: 0; padding: 4px; border: 2px solid transparent; border-radius: 6px; min-width: 0 }
figure:first-child { background: #eef1f5; margin-right: 12px }
figure.same { border-color: #1a7f4b }
img { display: block; margin: 0 auto 4px }
figcaption > * { display: -webkit-box; -webkit-box-orient: vertical; -webkit-line-clamp: 3; overflow: hidden;
  overflow-wrap: anywhere }
small { font-size: 11px; color: #595959 }
</style>
<h1>Search results</h1>
"""


def _figure(photo: bytes, title: str, category: Node, footer: str, *, same: bool = False) -> str:
    image = f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(photo).decode()}">' if photo else ""
    leaf = f'<small title="{escape(show(category))}">{escape(category[-1])}</small>' if category else ""
    caption = f"<span>{escape(title[:300])}</span>{leaf}<small>{escape(footer[:300])}</small>"
    return f'<figure class="{"same" * same}">{image}<figcaption>{caption}</figcaption></figure>'


def _section(index: Index, answer: Answer, shows_photo: bool) -> str:
    query, gallery = answer.query, index.gallery
    pixels = first_readable(query.photos if shows_photo else (), THUMBNAIL_SIZE).pixels
    footer = answer.note or ("" if query.id == query.title else query.id)
    figures = [_figure(b"" if pixels is None else as_jpeg(pixels), query.texts()[0], query.label, footer)]
    for row, score in answer.hits[:MOST_HITS]:
        own, title, category = (gallery.column(name, [row])[0] for name in ("id", "title", "category"))
        same = bool(query.label) and node_key(query.label) == node_key(tuple(category))
        figures.append(_figure(gallery.thumbnail(row), title, category, f"{own} · {score:.3f}", same=same))
    return f"<section>{''.join(figures)}</section>\n"


def with_sheet(index: Index, answers: Answers, path: Path) -> Iterable[Answer]:
    """The answers as they come. The sheet is written once the last has passed."""
    sections, count = [], 0
    for count, answer in enumerate(answers.stream, 1):
        if count <= MOST_QUERIES:
            sections.append(_section(index, answer, answers.by == "image"))
        yield answer
    legend = f"{len(sections):,} of {count:,} queries, each before its hits. A green frame marks the query's category."
    with replacing(path) as draft:
        draft.write_text(f"{HEAD}<p>{legend}</p>\n{''.join(sections)}</html>\n", "utf-8", "backslashreplace")
