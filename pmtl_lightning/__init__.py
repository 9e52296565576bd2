"""Sort retail products into a taxonomy. These functions are the verbs of the `pmtl-stage` command.

Each imports what it needs when it is called, so that importing the package does not import torch.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from importlib import import_module
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pmtl_lightning.errors import InputError

if TYPE_CHECKING:
    from pmtl_lightning.catalog.inputs import Rows
    from pmtl_lightning.model.model import Model
    from pmtl_lightning.pipeline.compare import Comparison
    from pmtl_lightning.pipeline.run import RunResult
    from pmtl_lightning.search.index import Index

__all__ = [
    "InputError",
    "audit",
    "check",
    "compare",
    "evaluate",
    "export",
    "index",
    "init",
    "load",
    "open_index",
    "plan",
    "predict",
    "run",
    "search",
    "serve",
    "update",
]

# A subpackage's first import sets its name in this module. Done now, it cannot replace the verb `search` later.
import_module(".search", __name__)

StrPath = str | PathLike[str]


def run(
    stage: str | None = None,
    *,
    data: StrPath | None = None,
    out: StrPath | None = None,
    recipe: StrPath | None = None,
    configs: str | Sequence[str | Path] = (),
    settings: Mapping[str, Any] | None = None,
    devices: int | None = None,
    force: bool = False,
    from_run: StrPath | None = None,
    wandb: bool = False,
) -> RunResult:
    """Build a stage and all that it needs. `settings` are dotted, as in `{"stages.level2.epochs": 5}`."""
    from pmtl_lightning.pipeline import job, run

    options: dict[str, Any] = {"data": data, "out": out, "recipe": recipe, "configs": configs, "settings": settings}
    return run.run(job.Job.of(stage, devices=devices, force=force, from_run=from_run, wandb=wandb, **options))


def plan(stage: str | None = None, **options_of_run: Any) -> list[dict[str, str]]:
    """The `stage`, `state` and `why` of each stage that `run` would need."""
    from pmtl_lightning.pipeline.job import Job
    from pmtl_lightning.pipeline.plan import Planner

    return [asdict(status) for status in Planner(Job.of(stage, **options_of_run), thorough=False).plan_with_sizes()]


def compare(*recipes: StrPath, seeds: int = 3, stage: str | None = None, **options_of_run: Any) -> Comparison:
    """Train recipes side by side. `"tp1+unmasked"` is a recipe with a config of its own."""
    from pmtl_lightning.pipeline import compare

    return compare.compare([fspath(recipe) for recipe in recipes], seeds, stage, options_of_run)


def init(table: StrPath, *, force: bool = False) -> dict[str, Any]:
    """Write `pmtl.yaml` for a table, and return the proposed mapping of its columns."""
    from pmtl_lightning.pipeline import project

    return project.init(table, force=force).model_dump()


def check(
    table: StrPath, *, configs: Sequence[str | Path] = (), settings: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """What is wrong with a table. It can be trained on if `errors` is empty."""
    from pmtl_lightning.pipeline import project

    found, proposed = project.check(table, configs, settings)
    return {**found.summary(), "proposed_columns": proposed and proposed.model_dump()}


def load(path: StrPath, device: str | None = None, root: str | None = None, *, trusted: Rows | None = None) -> Model:
    """Load an export, a stage's folder, or the latest target of a run folder, on a GPU if there is one.

    With `trusted`, its precision promise rests on that table's labels.
    """
    from pmtl_lightning.model.folder import find_model

    folder = find_model(Path(path))  # a wrong path is refused before torch loads
    from pmtl_lightning.model.model import Model
    from pmtl_lightning.pipeline.inference import trusting

    return trusting(Model(folder, device, root), trusted)


def evaluate(
    model: StrPath | Model,
    rows: Rows,
    *,
    by: str | None = None,
    baseline: Rows | None = None,
    report: StrPath | None = None,
    devices: int | None = None,
    root: str | None = None,
) -> dict[str, Any]:
    """A model's metrics on a labelled table, DataFrame or list of dicts. `report` names an HTML file to write."""
    from pmtl_lightning.pages import require_page_name
    from pmtl_lightning.pipeline import inference

    if page := Path(report) if report else None:
        require_page_name(page)
    work = partial(inference.evaluate, rows, by, baseline, page)
    return inference.with_model(_path_or_model(model), devices, root, work)


def predict(
    model: StrPath | Model,
    rows: Rows,
    out: StrPath,
    *,
    min_precision: float | None = None,
    trusted: Rows | None = None,
    top_k: int = 1,
    parent_column: str | None = None,
    devices: int | None = None,
    root: str | None = None,
) -> dict[str, int]:
    """Stream predictions into a CSV, Parquet or JSON Lines file. Returns how many rows got each note, or none."""
    from pmtl_lightning.catalog.output import writer_for
    from pmtl_lightning.config import Ask
    from pmtl_lightning.pipeline import inference
    from pmtl_lightning.recipes import validate

    ask = validate(Ask, {"min_precision": min_precision, "top_k": top_k})
    if trusted is not None and not min_precision:
        raise InputError("--trusted goes with --min-precision.")
    writer_for(path := _output(out, rows, trusted))
    work = partial(inference.predict, rows, path, ask, parent_column, trusted)
    return inference.with_model(_path_or_model(model), devices, root, work)


def audit(run: StrPath, rows: Rows, out: StrPath) -> dict[str, Any]:
    """Rank a table's likely wrong labels into `out`, with a page and two more tables beside it. Returns counts."""
    from pmtl_lightning.catalog.output import writer_for
    from pmtl_lightning.pipeline.run_folder import run_of

    writer_for(ranking := _output(out, rows))
    folder, target = run_of(Path(run), "audit")
    from pmtl_lightning.pipeline import auditing

    for path in auditing.beside(ranking).values():
        _output(path, rows)
    return auditing.audit(folder, target, rows, ranking)


def update(run: StrPath, out: StrPath, *, add: StrPath | None = None, mapping: StrPath | None = None) -> dict[str, Any]:
    """Write a new run folder, with added or corrected rows, or a changed tree. Returns what changed."""
    from pmtl_lightning.catalog.storage import located
    from pmtl_lightning.pipeline.updating import update

    return update(Path(run), _output(out), located(add) if add else None, located(mapping) if mapping else None)


def export(model: StrPath, out: StrPath, *, onnx: bool = False, trusted: Rows | None = None) -> dict[str, Any]:
    """Write a folder that predicts with no network and no run folder. Returns what its `export.json` holds."""
    from pmtl_lightning.pipeline.exporting import export

    return export(Path(model), _output(out), onnx, trusted)


def serve(model: StrPath, *, index: StrPath | None = None, **settings: Any) -> None:
    """Answer HTTP requests until a signal comes. `settings` are `host`, `port` and `queue`."""
    from pmtl_lightning.config import Serving
    from pmtl_lightning.garbage import seldom_collected
    from pmtl_lightning.recipes import validate
    from pmtl_lightning.server.listening import listen, server_on

    serving = validate(Serving, settings)
    with listen(serving) as socket, seldom_collected():  # a port that is taken is refused before the model loads
        server_on(socket, load(model), open_index(index) if index else None, serving).run([socket])


def index(
    table: Rows,
    out: StrPath,
    *,
    model: StrPath | None = None,
    encoder: str | None = None,
    bridge: Rows | None = None,
    configs: Sequence[str | Path] = (),
    settings: Mapping[str, Any] | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Build an index of a table, or bring one in line with it. Returns what it holds, and what was left out."""
    from pmtl_lightning.model.folder import find_model
    from pmtl_lightning.pipeline.job import Job

    data, folder = (
        Job.of(out=out, configs=configs, settings=settings).config.data,
        find_model(Path(model)) if model else None,
    )
    from pmtl_lightning.pipeline.indexing import Request, build_index

    return build_index(Request(table, Path(out), folder, encoder, bridge, data, force))


def open_index(path: StrPath, device: str | None = None) -> Index:
    from pmtl_lightning.search.folder import read_manifest

    read_manifest(Path(path))  # a wrong path is refused before torch loads
    from pmtl_lightning.search.index import Index

    return Index(path, device)


def search(index: StrPath | Index, *, score: bool = False, sheet: StrPath | None = None, **query: Any) -> Any:
    """A list with a `query` and its `hits` for each query, or with `score`, their metrics. See `Index.answer`."""
    from pmtl_lightning.pipeline.searching import searched

    found = searched(open_index(index) if isinstance(index, str | PathLike) else index, score, sheet, query)
    return found if score else list(found)


def _path_or_model(model: StrPath | Model) -> Path | Model:
    return Path(model) if isinstance(model, str | PathLike) else model


def _output(out: StrPath, *inputs: Rows | None) -> Path:
    if "://" in str(out):
        raise InputError(f"Results are written to a disk, and {out} is a URL.")
    for table in inputs:
        if isinstance(table, str | PathLike):
            written, read = Path(out).resolve(), Path(table).resolve()
            if written == read or (read in written.parents and written.suffix.lower() == ".parquet"):
                harm = "replace" if written == read else "become a part of"
                raise InputError(f"The results would {harm} the table {table}. Name another output file.")
    return Path(out)
