"""The paired difference from another model's predictions of the same rows."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import sqrt
from os import PathLike
from statistics import NormalDist
from typing import Any

from pmtl_lightning.catalog.inputs import Rows, read_rows
from pmtl_lightning.catalog.output import without_apostrophe
from pmtl_lightning.config import Columns
from pmtl_lightning.errors import InputError
from pmtl_lightning.evaluation.cases import Case
from pmtl_lightning.evaluation.metrics import Outcome
from pmtl_lightning.taxonomy import Node, Taxonomy, node_key, show

Z = NormalDist().inv_cdf(0.975)
MOST_REGRESSIONS = 10
EXAMPLES = 5


def read_baseline(rows: Rows, columns: Columns, taxonomy: Taxonomy) -> dict[str, list[Node]]:
    """The paths for each id, in order. `predict`'s own columns come first, and then the model's mapping."""
    reader = read_rows(rows, columns, labels=True, root=None, content=False)
    if reader and {"id", "category"} <= reader.positions.keys():
        reader = read_rows(rows, Columns(separator=columns.separator), labels=True, root=None, content=False)
    if reader and not reader.id:
        raise reader.lacks("'id'")
    escaped = isinstance(rows, str | PathLike) and bool(reader and reader.table.delimiter)
    plain = without_apostrophe if escaped else str
    paths = defaultdict(list)
    for product in reader or ():
        path = taxonomy.respell((*map(plain, product.label[:1]), *product.label[1:]))
        paths[plain(product.id)].append(path[: taxonomy.depth])
    named = [path for own in paths.values() for path in own if path]
    if named and not any(path in taxonomy.spans for path in named):
        raise InputError(f"The baseline has none of this model's categories. Its first is '{show(named[0])}'.")
    return paths


def difference(pairs: Sequence[tuple[bool, bool]]) -> dict[str, Any]:
    """Of (ours, theirs) verdicts. The interval is Agresti and Min's, which holds where few rows differ."""
    fixed, broken = pairs.count((True, False)), pairs.count((False, True))
    rows, both = len(pairs), pairs.count((True, True))
    centre = (fixed - broken) / (rows + 2)
    margin = Z * sqrt(fixed + broken + 1 - (fixed - broken) * centre) / (rows + 2)
    return {
        "rows": rows,
        "accuracy": (both + fixed) / rows,
        "baseline_accuracy": (both + broken) / rows,
        "difference": (fixed - broken) / rows,
        "interval": [max(-1, centre - margin), min(1, centre + margin)],
        "fixed": fixed,
        "broken": broken,
    }


def against(baseline: dict[str, list[Node]], cases: Sequence[Case], depth: int) -> dict[str, Any]:
    used: Counter[str] = Counter()
    pairs: list[tuple[Case, Outcome]] = []
    for case in cases:
        if case.id and used[case.id] < len(paths := baseline.get(case.id, ())):
            # By key, since a category that this model lacks has no spelling of the tree's.
            pairs.append((case, Outcome(node_key(case.outcome.label), node_key(paths[used[case.id]]))))
            used[case.id] += 1
    if not pairs:
        theirs = next(iter(baseline), "")
        raise InputError(
            f"The baseline has none of the table's ids. Its first is '{theirs}', and the table's is '{cases[0].id}'."
        )
    levels = (
        [(case.outcome.right_at(level), theirs.right_at(level)) for case, theirs in pairs if len(theirs.label) >= level]
        for level in range(1, depth + 1)
    )
    return {
        **difference([(case.outcome.right, theirs.right) for case, theirs in pairs]),
        "rows_missing": len(cases) - len(pairs),
        "by_level": [difference(own) if own else None for own in levels],
        "regressions": _regressions(pairs),
    }


def _regressions(pairs: Sequence[tuple[Case, Outcome]]) -> list[dict[str, Any]]:
    """The categories that lost most rows."""
    rows, fixed = Counter(case.outcome.label for case, _ in pairs), Counter[Node]()
    broken: dict[Node, list[Case]] = defaultdict(list)
    for case, theirs in pairs:
        fixed[case.outcome.label] += case.outcome.right and not theirs.right
        if theirs.right and not case.outcome.right:
            broken[case.outcome.label].append(case)
    worst = sorted(broken, key=lambda label: (fixed[label] - len(broken[label]), -len(broken[label]), label))
    return [
        {
            "category": show(label),
            "rows": rows[label],
            "broken": len(broken[label]),
            "fixed": fixed[label],
            "now": show(Counter(case.outcome.predicted for case in broken[label]).most_common(1)[0][0]),
            "ids": [case.id for case in broken[label][:EXAMPLES]],
        }
        for label in worst[:MOST_REGRESSIONS]
    ]
