"""Results as tables on stdout. Users' text is shown as text: no markup and no control character acts."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

from pmtl_lightning.errors import printable
from pmtl_lightning.progress import duration

if TYPE_CHECKING:
    from pmtl_lightning.pipeline.compare import Comparison
    from pmtl_lightning.pipeline.run import RunResult

WIDTH_OF_A_LOG = 160
WORST_CLASSES = 10
EXAMPLES = 3
SEGMENTS = 30
PROMISE = {"precision": "delivers, %", "answered": "rows answered", "with_a_leaf": "with a leaf"}


def _table(header: Sequence[str], rows: Iterable[Sequence[object]], right: Iterable[int] = ()) -> None:
    table = Table(*header, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for position in right:
        table.columns[position].justify = "right"
    for row in rows:
        table.add_row(*(printable(f"{cell:,}" if isinstance(cell, int) else str(cell)) for cell in row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = WIDTH_OF_A_LOG
    with console.capture() as captured:
        console.print(table)
    print("".join(line.rstrip() + "\n" for line in captured.get().splitlines()))


def _percent(*shares: float | None) -> str:
    return " / ".join("-" if share is None else f"{100 * share:.2f}" for share in shares)


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return printable("; ".join(listed[:EXAMPLES]) + ("; ..." if len(listed) > EXAMPLES else ""))


def show_plan(statuses: Iterable[Mapping[str, str]]) -> None:
    _table(["stage", "state", "why"], (list(status.values()) for status in statuses))


def show_columns(columns: Mapping[str, Any]) -> None:
    named = {role: names if isinstance(names, list) else [names] for role, names in columns.items() if names}
    _table(["holds", "column"], ((role, ", ".join(names)) for role, names in named.items()))


def show_catalog(summary: Mapping[str, Any], *, examples: bool) -> None:
    contents = " and ".join({"text": "text", "image": "photos"}[modality] for modality in summary["modalities"])
    print(f"{summary['usable_rows']:,} of {summary['rows']:,} rows are usable{contents and ', with ' + contents}.")
    if summary["usable_rows"]:
        sizes = " / ".join(f"{size:,}" for size in summary["nodes_by_level"])
        print(f"Nodes by level: {sizes}, with {summary['leaves']:,} leaves.")
        print("Split: " + ", ".join(f"{count:,} {side}" for side, count in summary["split"].items()) + ".")
    print()
    if not summary["findings"]:
        return

    def row(finding: Mapping[str, Any]) -> list[object]:
        first = finding["examples"][0]
        lines = ", ".join(list(dict.fromkeys(str(example["line"]) for example in finding["examples"]))[:EXAMPLES])
        return [finding["count"], finding["meaning"], *([lines, first["detail"]] if examples else [])]

    _table(
        ["count", "finding", *(["lines", "the first"] if examples else [])], map(row, summary["findings"]), right=[0]
    )


def show_run(result: RunResult) -> None:
    show_catalog(result.catalog, examples=False)
    rows = [
        (
            stage,
            f"{metrics['rows']:,} {side}",
            _percent(*metrics["accuracy"]),
            _percent(metrics["macro_f1"]),
            duration(result.seconds[stage]) if stage in result.built else "reused",
        )
        for stage, sides in result.metrics.items()
        for side, metrics in sides.items()
    ]
    if rows:
        _table(["stage", "rows", "accuracy by level, %", "macro-F1", "time"], rows, right=[3, 4])
        _show_comparison(result.comparison)
        _show_gaps(result.metrics[result.target]["held-out"], "held-out ")


def _show_comparison(lines: Sequence[Mapping[str, Any]]) -> None:
    if lines:
        rows = (
            (
                line["model"] + " (chosen)" * line["chosen"],
                f"{line['rows']:,} {line['side']}",
                _percent(line["leaf_accuracy"]),
                _percent(line["macro_f1"]),
            )
            for line in lines
        )
        _table(["model", "rows", "leaf accuracy, %", "macro-F1"], rows, right=[2, 3])


def show_recipes(comparison: Comparison) -> None:
    def spread(line: Mapping[str, Any], key: str) -> str:
        deviation = line[f"{key}_sd"]
        return _percent(line[key]) + ("" if deviation is None else f" ±{100 * deviation:.1f}")

    levels = [key for key in comparison.lines[0] if re.fullmatch(r"level\d+", key)]
    columns = {key: f"level {key[5:]}" for key in levels}
    columns |= {f"{key}_given_parent": f"{key[5:]} given parent" for key in levels[1:]}
    columns |= {"macro_f1": "macro-F1", "impossible_raw_paths": "impossible raw"}
    rows = (
        [
            line["recipe"],
            *(spread(line, key) for key in columns),
            duration(line["seconds"]),
            f"{line['megabytes']:,.1f}",
        ]
        for line in comparison.lines
    )
    _table(["recipe", *columns.values(), "time", "MB"], rows, right=range(1, len(columns) + 3))
    seeds = comparison.lines[0]["seeds"]
    print(
        f"Percent of {comparison.rows:,} {comparison.side} rows"
        + f", ± the deviation over {seeds} seeds" * (seeds > 1)
        + "."
    )
    print("Impossible raw: each level's best class, before decoding, forms no path. Predictions always do.")
    print(f"The table is in {comparison.table}.")


def show_metrics(metrics: Mapping[str, Any]) -> None:
    levels = zip(metrics["rows_by_level"], metrics["accuracy"], metrics["accuracy_given_parent"], strict=True)
    _table(
        ["level", "rows", "accuracy, %", "given the true parent"],
        ((level, rows, _percent(own), _percent(given)) for level, (rows, own, given) in enumerate(levels, 1)),
        right=range(4),
    )
    print(
        f"Leaves: accuracy {_percent(metrics['leaf_accuracy'])}, macro-F1 {_percent(metrics['macro_f1'])}. "
        f"Hierarchical F1 {_percent(metrics['hierarchical_f1'])}.\n"
    )
    promises = ([f"{own['asked']:.0%}", *(_percent(own[key]) for key in PROMISE)] for own in metrics["promises"])
    _table(["--min-precision", *PROMISE.values()], promises, right=range(4))
    if metrics["calibration_error"] is not None:
        print(f"Calibration error {metrics['calibration_error']:.3f}.\n")
    if "by" in metrics:
        _show_segments(metrics["by"])
    if "baseline" in metrics:
        show_difference(metrics["baseline"], "baseline")
    deepest = max(row["level"] for row in metrics["per_class"])
    missed = [row for row in metrics["per_class"] if row["level"] == deepest and row["accuracy"] < 1]
    missed.sort(key=lambda row: row["rows"] * (row["accuracy"] - 1))
    if missed:
        worst = ((row["category"], row["rows"], _percent(row["accuracy"])) for row in missed[:WORST_CLASSES])
        _table(["most errors (--json has every class)", "rows", "accuracy, %"], worst, right=[1, 2])
    if seen := metrics["rows_seen_in_training"]:
        print(f"{seen:,} rows were seen in training, so these figures flatter the model.")
    if unscored := metrics["rows_unscored"]:
        print(f"{unscored:,} rows could not be scored, and count as wrong.")
    show_notes(metrics["notes"])
    for why, count in metrics["rows_left_out"].items():
        print(f"{count:,} rows left out: {why}.")
    _show_gaps(metrics, "")


def _show_segments(by: Mapping[str, Any]) -> None:
    rows = (
        (own["value"] or "(empty)", own["rows"], _percent(*own["accuracy"]), _percent(own["macro_f1"]))
        for own in by["segments"][:SEGMENTS]
    )
    more = " (--json has more)" * (len(by["segments"]) > SEGMENTS)
    _table([printable(by["column"]) + more, "rows", "accuracy by level, %", "macro-F1"], rows, right=[1, 2, 3])


def show_difference(paired: Mapping[str, Any], other: str) -> None:
    rows = (
        (
            name,
            _percent(own["accuracy"]),
            _percent(own["baseline_accuracy"]),
            f"{100 * own['difference']:+.2f}",
            " to ".join(f"{100 * end:+.2f}" for end in own["interval"]),
            own["fixed"],
            own["broken"],
        )
        for name, own in [*enumerate(paired["by_level"], 1), ("whole path", paired)]
        if own
    )
    _table(["level", "accuracy, %", other, "difference", "95% interval", "fixed", "broken"], rows, right=range(1, 7))
    if paired["rows_missing"]:
        print(f"{paired['rows_missing']:,} rows are not in the {other}, and are left out of that table.\n")
    if paired["regressions"]:
        worst = ([own[key] for key in ("category", "rows", "broken", "fixed", "now")] for own in paired["regressions"])
        _table(["worst regressions", "rows", "broken", "fixed", "now taken for"], worst, right=[1, 2, 3])


def show_audit(summary: Mapping[str, Any], out: str) -> None:
    files = {name: printable(path) for name, path in summary["files"].items()}
    print(f"{printable(out)} ranks {summary['rows']:,} labels. The model prefers another for {summary['suspects']:,}.")
    print(f"{files['identical']} has {summary['identical_groups']:,} groups of one product under several labels.")
    print(f"{files['pairs']} has {summary['blurred_pairs']:,} pairs of leaves that cannot be told apart.")
    print(f"{files['page']} shows the worst of each.")
    if learnt := summary["rows_without_unseen_scores"]:
        print(
            f"{learnt:,} rows come last, with no score: this model was fine-tuned on them, and would repeat their "
            "labels. To judge them, run the default recipe's fusion-dev on the same table, and audit that."
        )
    if blank := summary["rows_unjudged"] - learnt:
        print(f"{blank:,} rows come last, with no score: they have nothing that the model reads.")
    if summary["rows_left_out"]:
        print(f"{summary['rows_left_out']:,} rows are left out: they have no category, or too many fields.")


def show_update(summary: Mapping[str, Any]) -> None:
    rows = [f"{summary[f'rows_{how}']:,} {how}" for how in ("added", "corrected", "dropped")]
    print(f"Rows: {', '.join(rows)}.")
    for finding in summary["findings"]:
        print(f"Added table, from line {finding['examples'][0]['line']}: {finding['count']:,} {finding['meaning']}.")
    for key, what in (
        ("new_leaves", "new"),
        ("moved", "renamed or moved"),
        ("merged", "merged"),
        ("split", "split"),
        ("retired", "retired"),
    ):
        if own := summary[key]:
            names = [f"{old} -> {new}" for old, new in own.items()] if isinstance(own, dict) else own
            print(f"{len(own):,} leaves are {what}: {_some(names)}")
    print()
    lines = (
        (when, summary[when]["rows"], _percent(*summary[when]["accuracy"]), _percent(summary[when]["macro_f1"]))
        for when in ("before", "after")
    )
    _table(["model", f"{summary['side']} rows", "accuracy by level, %", "macro-F1"], lines, right=[1, 2, 3])
    if summary["paired"]:
        print(f"On the {summary['paired']['rows']:,} {summary['side']} rows that both have:\n")
        show_difference(summary["paired"], "old model")


def show_export(summary: Mapping[str, Any], folder: str) -> None:
    print(f"{printable(folder)} holds the model {summary['id']}, in {summary['bytes'] / 1e6:,.1f} MB.")
    if graphs := summary.get("onnx"):
        whole = "model.onnx" in graphs
        print(f"onnx/ holds {'the whole model' if whole else 'its neural members'}: {', '.join(graphs)}.")
        print("onnx/graphs.json describes their inputs." + " The fusion of their scores is not in ONNX." * (not whole))


def show_index(summary: Mapping[str, Any], folder: str) -> None:
    held, kind = "photos" if summary["holds"] == "image" else "titles", "exact" if summary["exact"] else "approximate"
    print(f"{printable(folder)} holds the {held} of {summary['products']:,} products, for {kind} search.")
    print(f"{summary['embedded']:,} were embedded now, and {summary['removed']:,} removed.")
    if count := summary["predicted_categories"]:
        print(f"{count:,} have no category in the table, and got the model's.")
    for why, count in summary["left_out"].items():
        print(f"{count:,} rows left out, and listed in left_out.csv: {why}.")
    for detail in summary["unmapped"]:
        print(f"A column was not read: {printable(detail)}. `pmtl-stage init` maps it.")
    if summary["photos_not_fetched"]:
        print("The photos are URLs, which are fetched only under data.root.")
    if summary["holds"] == "image" and "dual" not in summary["titles_to_photos"]:
        how = "uses CBB-FE's bridge" if summary["titles_to_photos"] else "is not possible"
        print(f"Search by text {how}. For that, an index with no --model or --encoder is far better.")


def show_hits(answer: Mapping[str, Any], titles: Sequence[str]) -> None:
    print(printable(answer["query"]) + ("" if answer["hits"] else f": {answer.get('note', 'no hits')}"))
    if answer["hits"]:
        rows = (
            (f"{hit['score']:.3f}", hit["id"], title, hit["category"])
            for hit, title in zip(answer["hits"], titles, strict=True)
        )
        _table(["score", "id", "title", "category"], rows, right=[0])


def show_search_scores(metrics: Mapping[str, Any]) -> None:
    rows = (
        [f"same {line['relevance']}", line["queries"], line["with_nothing_relevant"], line["k"]]
        + [_percent(line[key]) for key in ("recall", "top_k_accuracy", "ndcg")]
        for line in metrics["scores"]
    )
    header = ["relevant", "queries", "with none in the gallery", "k", "recall, %", "top-k accuracy, %", "NDCG, %"]
    _table(header, rows, right=range(1, 7))
    if count := metrics["unanswered"]:
        print(f"{count:,} queries had nothing to search by, and count as misses.")


def show_notes(notes: Mapping[str, int]) -> None:
    for note, count in notes.items():
        if note:
            print(f"{count:,} rows noted: {note}.")


def _show_gaps(metrics: Mapping[str, Any], side: str) -> None:
    if unseen := metrics["unseen_categories"]:
        count = sum(unseen.values())
        print(f"{count:,} {side}rows have a category that training never saw, and count as wrong: {_some(unseen)}")
    if absent := metrics["leaves_not_evaluated"]:
        print(f"{len(absent):,} leaves have no {side}row, and were not evaluated: {_some(absent)}")
