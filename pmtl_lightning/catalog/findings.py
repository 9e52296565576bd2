"""The kinds of dirt that a catalog can have, and what is done about each."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

KINDS = {
    "above_header": "lines above the header, skipped",
    "other_sheet": "sheets with other columns, skipped",
    "not_a_photo": "files in the tree that are not named as photos, skipped",
    "unmapped_column": "columns that look useful and are not read; `pmtl-stage init` maps them",
    "stray_quote": "rows with a quoted field that seems to hold further rows; check their quotes",
    "too_many_fields": "rows with more fields than the header, left out",
    "too_few_fields": "rows with fewer fields than the header, read with the last ones empty",
    "repeated_id": "rows that repeat an id",
    "no_category": "rows with no category, left out",
    "gap_in_path": "paths with an empty level, cut there",
    "not_in_taxonomy": "categories that the taxonomy file lacks, left out",
    "respelled": "categories merged with another spelling",
    "inner_category": "rows that stop at an inner node, and teach only the levels that they have",
    "single_row_leaf": "leaves with one row, trained on but not evaluated",
    "unseen_category": "held-out rows whose category has no training row, counted as wrong",
    "no_content": "rows with neither text nor a usable photo, left out",
    "no_title": "rows with no title",
    "html": "rows with HTML tags or entities, cleaned to text",
    "no_photo": "rows that name no photo",
    "several_photos": "rows with several photos, of which the first readable one is used",
    "photo_missing": "photo files that do not exist",
    "photo_forbidden": "photo files that this user may not read",
    "photo_empty": "photo files that are empty",
    "photo_unreadable": "photos that are damaged, cut short or not images",
    "photo_too_large": "photos over a size limit",
    "photo_url": "photos given as URLs, which are not fetched",
    "photo_converted": "photos converted to upright RGB on white",
    "placeholder": "rows whose title or photo very many rows share, not linked in the split",
    "duplicate_across_splits": "held-out rows that share a group, title or photo with another side of your split",
}
LEFT_OUT = {"too_many_fields", "no_category", "not_in_taxonomy", "no_content"}


@dataclass(frozen=True, slots=True)
class Finding:
    kind: str
    line: int
    id: str
    detail: str = ""


def why_left_out(findings: Iterable[Finding]) -> str:
    """Sentences to end a message with."""
    causes = Counter(finding.kind for finding in findings if finding.kind in LEFT_OUT)
    return "".join(f" {count:,} {KINDS[kind]}." for kind, count in causes.items())
