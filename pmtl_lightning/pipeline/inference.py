"""`evaluate` and `predict`, on one rank or on all of a job's."""

import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pmtl_lightning.catalog.output import write_table
from pmtl_lightning.catalog.sources import Sources
from pmtl_lightning.catalog.storage import located
from pmtl_lightning.config import Ask, Data, Machine
from pmtl_lightning.files import digest
from pmtl_lightning.model.folder import MODEL_FILE, find_model
from pmtl_lightning.pipeline.journal import journal_for
from pmtl_lightning.pipeline.launch import on_ranks
from pmtl_lightning.progress import say
from pmtl_lightning.recipes import validate
from pmtl_lightning.taxonomy import show

if TYPE_CHECKING:
    from pmtl_lightning.catalog.inputs import Rows
    from pmtl_lightning.model.model import Model, Spread
    from pmtl_lightning.training.ranks import Ranks


def with_model[T](model: Path | Model, devices: int | None, root: str | None, work: Callable[[Model, Ranks], T]) -> T:
    """A model that is loaded already stays in this process, on its own device."""
    if isinstance(model, Path):
        folder = find_model(model)  # a wrong path is refused before torch loads
        return on_ranks(
            validate(Machine, {} if devices is None else {"devices": devices}), partial(_load_for, work, folder, root)
        )
    if devices not in (None, 1) or root:
        raise ValueError("`devices` and `root` go with a model's path. A loaded model has its own.")
    from pmtl_lightning.training.ranks import Ranks

    return work(model, Ranks(model.device))


def _load_for[T](work: Callable[[Model, Ranks], T], folder: Path, root: str | None, ranks: Ranks) -> T:
    from pmtl_lightning.model.model import Model

    return work(Model(folder, ranks.device, root), ranks)


def evaluate(
    rows: Rows, by: str | None, baseline: Rows | None, report: Path | None, model: Model, ranks: Ranks
) -> dict[str, Any]:
    from pmtl_lightning.evaluation import evaluate

    found = evaluate.evaluate(model, rows, ranks.map, by, baseline)
    if report and ranks.first:
        from pmtl_lightning.evaluation.report import Report
        from pmtl_lightning.pipeline.reporting import history_of

        folder, table = model.folder.resolve(), Path(rows).name if isinstance(rows, str | PathLike) else "a table"
        history = history_of(folder)
        name = f"{folder.parent.name} / {folder.name}" if history.stages else folder.name
        parts = (model.manifest, model.calibration, found.cases, found.figures, found.examples, history)
        Report(f"{name} on {table}", "labelled", *parts).write(report)
    return found.figures


def trusting(model: Model, trusted: Rows | None, spread: Spread = map) -> Model:
    if trusted is None:
        return model
    from pmtl_lightning.evaluation import trusted as promise

    return promise.trusting(model, trusted, spread)


def predict(
    rows: Rows, out: Path, ask: Ask, parent: str | None, trusted: Rows | None, model: Model, ranks: Ranks
) -> dict[str, int]:
    from pmtl_lightning.model.answers import cells_of, columns_of

    products, columns = model.read(rows, labels=False, parent=parent), columns_of(ask, model.taxonomy)
    model = trusting(model, trusted, ranks.map)
    with ExitStack() as held:
        journal = held.enter_context(journal_for(out, _request(rows, ask, parent, model))) if ranks.first else None
        answers = model.answers(
            islice(products, ranks.on_first(lambda: journal.done if journal else 0), None), ask, ranks.map
        )
        if not journal:
            deque(answers, maxlen=0)
            return {}
        journal.extend(cells_of(answer, ask, model.taxonomy) for answer in answers)
        notes, depths, leaves = Counter[str](), Counter[str](), set(map(show, model.taxonomy.leaves))
        note, safe = (list(columns).index(name) if name in columns else 0 for name in ("note", "safe_category"))

        def counted() -> Iterator[list[Any]]:
            for line in journal:
                notes[line[note]] += 1
                if safe:
                    depths["a leaf" if line[safe] in leaves else "a branch" if line[safe] else "nothing"] += 1
                yield line

        write_table(out, columns, counted())
    if depths:
        shares = (f"{what} for {depths[what] / depths.total():.1%}" for what in ("a leaf", "a branch", "nothing"))
        say(f"At a precision of {ask.min_precision:g}, safe_category is {', '.join(shares)} of the rows.")
    return dict(notes)


def _request(rows: Rows, ask: Ask, parent: str | None, model: Model) -> str:
    """Equal for the same table, model and options. Rows in memory are never known to be the same."""
    if not isinstance(rows, str | PathLike):
        return uuid.uuid4().hex
    sources = Sources.of_table(Data(table=located(rows)))
    sources.watch([str(model.folder.resolve() / MODEL_FILE)])
    return digest([sources.stamps, ask.model_dump(), parent, model.root, asdict(model.calibration)])
