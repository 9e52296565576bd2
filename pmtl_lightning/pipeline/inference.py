"""`evaluate` and `predict`, on one rank or on all of a job's."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pmtl_lightning.catalog.output import write_table
from pmtl_lightning.config import Machine
from pmtl_lightning.model.folder import find_model
from pmtl_lightning.pipeline.launch import on_ranks
from pmtl_lightning.recipes import validate

if TYPE_CHECKING:
    from pmtl_lightning.catalog.rows import Rows
    from pmtl_lightning.model.model import Model
    from pmtl_lightning.training.ranks import Ranks

T = TypeVar("T")


def with_model(
    model: "Path | Model", devices: int | None, root: str | None, work: Callable[["Model", "Ranks"], T]
) -> T:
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


def _load_for(work: Callable[["Model", "Ranks"], T], folder: Path, root: str | None, ranks: "Ranks") -> T:
    from pmtl_lightning.model.model import Model

    return work(Model(folder, ranks.device, root), ranks)


def evaluate(rows: "Rows", model: "Model", ranks: "Ranks") -> dict[str, Any]:
    from pmtl_lightning.evaluation import evaluate

    return evaluate.evaluate(model, rows, ranks.map)


def predict(rows: "Rows", out: Path, model: "Model", ranks: "Ranks") -> dict[str, int]:
    notes: Counter[str] = Counter()
    position = list(model.output_columns).index("note")

    def counted() -> Iterator[tuple[Any, ...]]:
        for answer in model.answers(model.read(rows, labels=False), ranks.map):
            notes[answer[position]] += 1
            yield answer

    if ranks.first:
        write_table(out, model.output_columns, counted())
    else:
        for _ in counted():
            pass
    return dict(notes)
