"""The `pmtl-stage` command: results on stdout, progress on stderr."""

import io
import json
import os
import re
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import pmtl_lightning as api
from pmtl_lightning import terminal
from pmtl_lightning.errors import InputError, printable
from pmtl_lightning.placement import is_first_rank
from pmtl_lightning.progress import say
from pmtl_lightning.sigterm import exiting_on_sigterm

app = typer.Typer(
    help="Sort retail products into a taxonomy. To try it: pmtl-stage run level2 -c tiny",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Stage = Annotated[str | None, Argument(help="The target, such as level2. By default, the recipe's best model.")]
Table = Annotated[str, Argument(help="CSV, TSV, xlsx, Parquet or JSON Lines, at a path or URL; or a tree of photos.")]
Model = Annotated[Path, Argument(help="A run folder, one stage's folder in it, or an export.")]
Run = Annotated[Path, Argument(help="A run folder, or one stage's folder in it.")]
Data = Annotated[str | None, Option(metavar="TABLE", help="The catalog to train on.")]
Out = Annotated[str | None, Option(metavar="DIR", help="The run folder. By default, runs/RECIPE.")]
Recipe = Annotated[str | None, Option(metavar="NAME|FILE", help="The method, such as default or pmtl.")]
Configs = Annotated[list[str] | None, Option("--config", "-c", metavar="NAME|FILE", help="Settings. Later ones win.")]
Sets = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="One setting: stages.level2.epochs=5.")]
Devices = Annotated[int | None, Option(metavar="N", help="GPUs, or CPU processes, on each node.")]
Force = Annotated[bool, Option("--force", help="Build stale stages again.")]
From = Annotated[
    Path | None, Option("--from", metavar="RUN", help="Take what matches from this run, and start the rest from it.")
]
Wandb = Annotated[bool, Option("--wandb", help="Track the run in Weights & Biases.")]
Root = Annotated[str | None, Option(metavar="URL", help="Fetch photos under this URL. By default, as in training.")]
Trusted = Annotated[str | None, Option(metavar="TABLE", help="Rest the precision promise on these labels.")]
Results = Annotated[str, Option("--out", "-o", metavar="OUT", help="A .csv, .parquet or .jsonl file.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def _options(configs: list[str] | None, sets: list[str] | None, **others: Any) -> dict[str, Any]:
    from pmtl_lightning.recipes import parse_assignments

    return {"configs": configs or [], "settings": parse_assignments(sets or []), **others}


def _print_json(value: object) -> None:
    print(json.dumps(value, indent=1))


def _suggest(*words: object) -> None:
    print(f"\nNext: pmtl-stage {printable(shlex.join(map(str, words)))}")


@app.command()
def run(
    stage: Stage = None,
    data: Data = None,
    out: Out = None,
    recipe: Recipe = None,
    configs: Configs = None,
    sets: Sets = None,
    devices: Devices = None,
    from_run: From = None,
    wandb: Wandb = False,
    force: Force = False,
) -> None:
    """Train a stage and all that it needs. Skips what is done, and resumes what was cut off."""
    from pmtl_lightning.pipeline.prepare import FINDINGS_FILE, GENERATED_FILE

    options = _options(configs, sets, data=data, out=out, devices=devices, from_run=from_run, wandb=wandb, force=force)
    result = api.run(stage, recipe=recipe, **options)
    terminal.show_run(result)
    prepared = result.folder / "prepare"
    if result.catalog["findings"]:
        print(f"The rows behind each finding are in {prepared / FINDINGS_FILE}.")
    if result.metrics:
        print(f"The report is {result.report}.")
        generated = prepared / GENERATED_FILE
        _suggest("predict", result.model, generated if generated.exists() else "TABLE", "-o", "predictions.csv")


@app.command()
def plan(
    stage: Stage = None,
    data: Data = None,
    out: Out = None,
    recipe: Recipe = None,
    configs: Configs = None,
    sets: Sets = None,
    devices: Devices = None,
    from_run: From = None,
    wandb: Wandb = False,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Show what `run` would do with the same options, and why."""
    options = _options(configs, sets, data=data, out=out, devices=devices, from_run=from_run, wandb=wandb, force=force)
    (_print_json if as_json else terminal.show_plan)(api.plan(stage, recipe=recipe, **options))


@app.command()
def compare(
    recipes: Annotated[list[str], Argument(help="Such as pmtl tp1 flat. RECIPE+CONFIG adds a config to that one.")],
    data: Data = None,
    out: Annotated[str | None, Option(metavar="DIR", help="The runs' folder. By default, runs/compare.")] = None,
    seeds: Annotated[int, Option(metavar="N", help="How often to train each recipe.")] = 3,
    stage: Annotated[
        str | None, Option("--stage", metavar="STAGE", help="The target, in place of each one's best.")
    ] = None,
    configs: Configs = None,
    sets: Sets = None,
    devices: Devices = None,
    from_run: From = None,
    wandb: Wandb = False,
    force: Force = False,
) -> None:
    """Train recipes on one split, and show them in one table. Stages that they share are trained once."""
    options = _options(configs, sets, data=data, out=out, devices=devices, from_run=from_run, wandb=wandb, force=force)
    terminal.show_recipes(api.compare(*recipes, seeds=seeds, stage=stage, **options))


@app.command()
def init(table: Table, force: Annotated[bool, Option("--force", help="Replace pmtl.yaml.")] = False) -> None:
    """Propose which column holds what, and write it to pmtl.yaml."""
    terminal.show_columns(api.init(table, force=force))
    print("Wrote pmtl.yaml. Edit it if a column is wrong.\n")
    terminal.show_catalog(summary := api.check(table), examples=True)
    for error in summary["errors"]:
        print(f"Before training: {printable(error)}")
    _suggest(*(["check", table] if summary["errors"] else ["run"]))


@app.command()
def check(table: Table, configs: Configs = None, sets: Sets = None, as_json: Json = False) -> None:
    """Report what is wrong with a table. Fails only if it cannot be trained on."""
    summary = api.check(table, **_options(configs, sets))
    if as_json:
        _print_json(summary)
    else:
        if summary["proposed_columns"]:
            print("The columns have other names. They were read as `pmtl-stage init` would map them:\n")
            terminal.show_columns(summary["proposed_columns"])
        terminal.show_catalog(summary, examples=True)
    if summary["errors"]:
        raise InputError(" ".join(summary["errors"]))


@app.command()
def evaluate(
    model: Model,
    table: Table,
    by: Annotated[str | None, Option(metavar="COLUMN", help="Also for each value of this column.")] = None,
    baseline: Annotated[str | None, Option(metavar="PREDICTIONS", help="Compare with these ids and paths.")] = None,
    report: Annotated[str | None, Option(metavar="FILE|none", help="By default, TABLE.report.html here.")] = None,
    devices: Devices = None,
    root: Root = None,
    as_json: Json = False,
) -> None:
    """Measure a model on a labelled table, and write a report."""
    if report is None and os.access(".", os.W_OK):
        report = f"{Path(table.partition('?')[0]).absolute().stem}.report.html"
    page = None if report == "none" else report
    metrics = api.evaluate(model, table, by=by, baseline=baseline, report=page, devices=devices, root=root)
    (_print_json if as_json else terminal.show_metrics)(metrics)
    if page:
        (say if as_json else print)(f"The report is {printable(page)}.")


@app.command()
def predict(
    model: Model,
    table: Table,
    out: Results,
    min_precision: Annotated[float | None, Option(metavar="P", help="Add safe_category, as right as 0.97.")] = None,
    trusted: Trusted = None,
    top_k: Annotated[int, Option(metavar="N", help="The likeliest N paths.")] = 1,
    parent_column: Annotated[str | None, Option(metavar="COLUMN", help="Predict below the path in it.")] = None,
    devices: Devices = None,
    root: Root = None,
) -> None:
    """Write a category and a confidence for each row of a table."""
    asked: dict[str, Any] = {"min_precision": min_precision, "top_k": top_k, "parent_column": parent_column}
    notes = api.predict(model, table, out, trusted=trusted, devices=devices, root=root, **asked)
    print(f"Wrote {sum(notes.values()):,} rows to {out}.")
    terminal.show_notes(notes)


@app.command()
def audit(run: Run, table: Table, out: Results) -> None:
    """Rank a table's likely wrong labels, and list identical products and leaves that blur."""
    terminal.show_audit(api.audit(run, table, out), out)


@app.command()
def update(
    run: Run,
    out: Annotated[str, Option("--out", "-o", metavar="DIR", help="A new run folder.")],
    add: Annotated[str | None, Option(metavar="TABLE", help="Examples of new leaves, and corrected rows.")] = None,
    mapping: Annotated[str | None, Option(metavar="FILE", help="A table of old and new paths.")] = None,
) -> None:
    """Make a new model from a run, with more rows or a changed tree. No encoder is trained."""
    terminal.show_update(api.update(run, out, add=add, mapping=mapping))
    print(f"The new model is {printable(out)}, and its report is {printable(str(Path(out, 'report.html')))}.")


@app.command()
def export(
    model: Model,
    out: Annotated[str, Option("--out", "-o", metavar="DIR", help="A new folder, or an earlier export.")],
    onnx: Annotated[bool, Option("--onnx", help="Also write the neural networks as ONNX.")] = False,
    trusted: Trusted = None,
) -> None:
    """Write a folder that predicts with no network and no run folder."""
    terminal.show_export(api.export(model, out, onnx=onnx, trusted=trusted), out)
    _suggest("serve", out)


@app.command()
def serve(
    model: Model,
    index: Annotated[Path | None, Option("--index", metavar="INDEX", help="Also search this index.")] = None,
    host: Annotated[str, Option(metavar="H", help="0.0.0.0 opens it to the network, with no login.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N")] = 8000,
    queue: Annotated[int, Option(metavar="ROWS", help="With this many waiting, answer 503.")] = 1024,
) -> None:
    """Predict and search over HTTP."""
    api.serve(model, index=index, host=host, port=port, queue=queue)


@app.command()
def index(
    table: Table,
    out: Annotated[str, Option("--out", "-o", metavar="INDEX", help="The index's folder.")],
    model: Annotated[Path | None, Option("--model", metavar="MODEL", help="Use its features, and its paths.")] = None,
    encoder: Annotated[str | None, Option(metavar="NAME", help="A pretrained encoder. By default, SigLIP 2.")] = None,
    bridge: Annotated[str | None, Option(metavar="TABLE", help="Titles with photos, for CBB-FE's method.")] = None,
    configs: Configs = None,
    sets: Sets = None,
    force: Annotated[bool, Option("--force", help="Allow another encoder, or the loss of most products.")] = False,
) -> None:
    """Index a table's products for search. Run again, it embeds only what is new or changed."""
    terminal.show_index(
        api.index(table, out, **_options(configs, sets, model=model, encoder=encoder, bridge=bridge, force=force)), out
    )


@app.command()
def search(
    index: Annotated[Path, Argument(help="A folder that `index` wrote.")],
    text: Annotated[str | None, Option(metavar="T", help="A title.")] = None,
    image: Annotated[Path | None, Option(metavar="FILE", help="A photo.")] = None,
    id: Annotated[str | None, Option("--id", metavar="ID", help="A product of the index.")] = None,
    queries: Annotated[str | None, Option(metavar="TABLE", help="A query on each row.")] = None,
    by: Annotated[str | None, Option(metavar="text|image", help="Which part of each row is the query.")] = None,
    under: Annotated[str | None, Option(metavar="PATH", help="Search only this subtree.")] = None,
    k: Annotated[int, Option("-k", metavar="N", help="Hits for each query.")] = 10,
    paths: Annotated[str | None, Option(metavar="likeliest|best|none", help="The model's paths to favour.")] = None,
    method: Annotated[str | None, Option(metavar="dual|bridge", help="From a title to photos.")] = None,
    neighbours: Annotated[int, Option(metavar="N", help="The bridge's nearest titles.")] = 3,
    weighted: Annotated[bool, Option("--weighted/--plain", help="The bridge's mean.")] = True,
    score: Annotated[bool, Option("--score", help="Print recall and NDCG in place of the hits.")] = False,
    sheet: Annotated[Path | None, Option(metavar="FILE", help="Also write a contact sheet, as HTML.")] = None,
    configs: Configs = None,
    sets: Sets = None,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each query.")] = False,
) -> None:
    """Find products from a title, a photo or an id."""
    from pmtl_lightning.config import Columns
    from pmtl_lightning.pipeline.job import Job
    from pmtl_lightning.pipeline.searching import searched

    query: dict[str, Any] = {
        "text": text,
        "image": image,
        "id": id,
        "queries": queries,
        "by": by,
        "under": under,
        "k": k,
    }
    query |= {"paths": paths, "method": method, "neighbours": neighbours, "weighted": weighted}
    if queries and (columns := Job.of(**_options(configs, sets)).config.data.columns) != Columns():
        query["columns"] = columns
    opened = api.open_index(index)
    found = searched(opened, score, sheet, query)
    if score:
        (_print_json if as_json else terminal.show_search_scores)(found)
        return
    for answer in found:
        if as_json:
            print(json.dumps(answer))
        else:
            rows = [opened.gallery.row_of[hit["id"]] for hit in answer["hits"]]
            terminal.show_hits(answer, opened.gallery.column("title", rows))


def _with_sets(words: list[str]) -> list[str]:
    """`--stages.level3.lr=0.001`, which is how a sweep's agent writes a parameter, as `--set`."""
    return [re.sub(r"^--(?=(seed|repeat|profile|\w+\.[\w.-]+)=)", "--set=", word) for word in words]


def main() -> None:
    if not is_first_rank():
        sys.stdout = io.StringIO()  # every rank has the results, and one shows them
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an ASCII locale must not fail on a category's name
    try:
        with exiting_on_sigterm():
            app(_with_sets(sys.argv[1:]), prog_name="pmtl-stage")
    except (InputError, OSError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
