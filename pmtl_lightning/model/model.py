"""A trained model, and the one way to predict with it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar

import torch

from pmtl_lightning.catalog.products import Product
from pmtl_lightning.catalog.rows import Rows, read_rows
from pmtl_lightning.config import Columns, Data
from pmtl_lightning.files import read_versioned, write_json
from pmtl_lightning.model.decoding import best_paths
from pmtl_lightning.model.folder import MODEL_FILE, MODEL_FORMAT, find_model
from pmtl_lightning.model.scorer import Batch, Loader, Scores
from pmtl_lightning.progress import Progress
from pmtl_lightning.recipes import validate
from pmtl_lightning.taxonomy import Taxonomy, show

if TYPE_CHECKING:
    import pandas as pd

Spread: TypeAlias = Callable[..., Iterable[Any]]
R = TypeVar("R")

FIRST_BATCH_ROWS, BATCH_ROWS = 16, 256
CONFIDENCE_DIGITS = 6


@dataclass(frozen=True)
class Manifest:
    """What `model.json` holds. `scorer` is the description that the model's kind wrote."""

    taxonomy: Taxonomy
    columns: Columns
    scorer: dict[str, Any]
    titles: bool
    root: str | None = None

    def save(self, folder: Path) -> None:
        stored = {"scorer": self.scorer, "columns": self.columns.model_dump(), "taxonomy": self.taxonomy.to_json()}
        write_json(folder / MODEL_FILE, {"format": MODEL_FORMAT, "titles": self.titles, "root": self.root, **stored})

    @classmethod
    def load(cls, folder: Path) -> Self:
        stored = read_versioned(folder / MODEL_FILE, MODEL_FORMAT)
        return cls(
            Taxonomy.from_json(stored["taxonomy"]),
            Columns.model_validate(stored["columns"]),
            stored["scorer"],
            stored["titles"],
            stored["root"],
        )


class Model:
    def __init__(
        self, path: str | PathLike[str], device: str | torch.device | None = None, root: str | None = None
    ) -> None:
        """Photos are fetched under `root`, which by default is the `data.root` of training."""
        self.folder = find_model(Path(path))
        manifest = Manifest.load(self.folder)
        self.taxonomy, self.columns, self.titles = manifest.taxonomy, manifest.columns, manifest.titles
        self.root = validate(Data, {"root": root or manifest.root}).root
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        with torch.random.fork_rng(devices=[]):  # building a network draws numbers, which are the caller's
            self.scorer = (loader := Loader(self.folder, self.taxonomy, self.device)).load(manifest.scorer)
        self.members = list(loader.loaded.values())

    @property
    def output_columns(self) -> dict[str, type]:
        ids = {"category_id": str} if self.taxonomy.ids else {}
        return {"id": str, "category": str, "confidence": float, "note": str, **ids}

    def predict(self, rows: Rows) -> "pd.DataFrame":
        """One answer for each row of a DataFrame, a list of dicts or a table file, in the same order."""
        import pandas as pd

        answers = list(self.answers(self.read(rows, labels=False)))
        index = rows.index if isinstance(rows, pd.DataFrame) else None
        return pd.DataFrame(answers, columns=list(self.output_columns), index=index).astype({"confidence": float})

    def read(self, rows: Rows, *, labels: bool) -> Iterable[Product]:
        if not (reader := read_rows(rows, self.columns, labels=labels, root=self.root)):
            return []
        offered = {"image": reader.images, "text": reader.title or (not self.titles and reader.details)}
        if isinstance(rows, str | PathLike) and not any(offered[modality] for modality in self.scorer.reads):
            raise reader.lacks(
                " or ".join(sorted("'title'" if own == "text" else "'image'" for own in self.scorer.reads))
            )
        return reader

    def each_batch(
        self, products: Iterable[Product], label: str, work: Callable[[Batch, Scores], list[R]], spread: Spread = map
    ) -> Iterator[R]:
        """What `work` makes of each product and its scores. `spread` is a `map` that may share the batches out."""

        def score(some: list[Product]) -> list[R]:
            batch = Batch(some)
            # TF32 convolutions would let a confidence move by more than 0.001 with its batch.
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                return work(batch, self.scorer(batch))

        with Progress(label) as progress:
            for results in spread(score, _batches(products)):
                yield from results
                progress.advance(len(results))

    def note(self, batch: Batch, row: int) -> str:
        return batch.note(row, self.scorer.reads, self.titles)

    def answers(self, products: Iterable[Product], spread: Spread = map) -> Iterator[tuple[Any, ...]]:
        """A stream of rows under `output_columns`. An unscored row has no category and no confidence."""
        return self.each_batch(products, "Predicting", self._answer, spread)

    def _answer(self, batch: Batch, scores: Scores) -> list[tuple[Any, ...]]:
        answers, width = [], len(self.output_columns)
        decoded = zip(best_paths(scores.log_probs, self.taxonomy), scores.scored.tolist(), strict=True)
        for row, ((path, chance), scored) in enumerate(decoded):
            category, confidence = (show(path), round(chance, CONFIDENCE_DIGITS)) if scored else ("", None)
            category_id = self.taxonomy.id_of.get(path, "") if scored else ""
            answers.append((batch.products[row].id, category, confidence, self.note(batch, row), category_id)[:width])
        return answers


def _batches(products: Iterable[Product]) -> Iterator[list[Product]]:
    """The same on any number of ranks, and so the answers are too. Small ones come first, to share a small table."""
    remaining, size = iter(products), FIRST_BATCH_ROWS
    while some := list(islice(remaining, size)):
        yield some
        size = min(2 * size, BATCH_ROWS)
