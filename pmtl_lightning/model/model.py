"""A trained model, and the one way to predict with it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from pmtl_lightning.catalog.inputs import Rows, read_rows
from pmtl_lightning.catalog.products import Product
from pmtl_lightning.config import Ask, Data
from pmtl_lightning.garbage import seldom_collected
from pmtl_lightning.model.answers import Answer, cells_of, columns_of
from pmtl_lightning.model.batch import BATCH_ROWS, Batch
from pmtl_lightning.model.beliefs import Beliefs, widths
from pmtl_lightning.model.calibration import Calibration, offer
from pmtl_lightning.model.decoding import below
from pmtl_lightning.model.folder import CALIBRATION_FILE, find_model
from pmtl_lightning.model.loader import Loader
from pmtl_lightning.model.manifest import Manifest
from pmtl_lightning.model.scorer import Reader, Scores, familiar
from pmtl_lightning.networks.masking import inside
from pmtl_lightning.progress import Progress, say
from pmtl_lightning.recipes import validate
from pmtl_lightning.taxonomy import Node
from pmtl_lightning.threads import chunks, in_threads

if TYPE_CHECKING:
    import pandas as pd

type Spread = Callable[..., Iterable[Any]]

FIRST_BATCH_ROWS = 16
# A linear model spends much of its time in Python: large batches save calls, and more threads would only wait.
LINEAR_BATCH_ROWS, LINEAR_THREADS = 1024, 4
CONFIDENCE_DIGITS = 6
STRANGE_NOTE = "unlike the training rows"
UNKNOWN_PARENT_NOTE = "parent is not in the model's tree"


class Model:
    def __init__(
        self,
        path: str | PathLike[str],
        device: str | torch.device | None = None,
        root: str | None = None,
        exact: bool = False,
    ) -> None:
        """Photos are fetched under `root`, which by default is the `data.root` of training. `exact` forbids bf16."""
        self.folder = find_model(Path(path))
        self.manifest = manifest = Manifest.load(self.folder)
        self.taxonomy, self.columns, self.titles = manifest.taxonomy, manifest.columns, manifest.titles
        self.calibration = Calibration.load(self.folder / CALIBRATION_FILE)
        self.root = validate(Data, {"root": root or manifest.root}).root
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        with torch.random.fork_rng(devices=[]):  # building a network draws numbers, which are the caller's
            self.scorer = (loader := Loader(self.folder, manifest.trained, self.device, exact)).load(manifest.scorer)
        self.members, self.has_networks = loader.loaded, manifest.scorer["kind"] != "ngram"
        self.batch_rows = BATCH_ROWS if self.has_networks else LINEAR_BATCH_ROWS
        self.readers = [member for member in self.members.values() if isinstance(member, Reader)]

    def predict(
        self, rows: Rows, *, min_precision: float | None = None, top_k: int = 1, parent_column: str | None = None
    ) -> "pd.DataFrame":  # noqa: UP037 (pandas loads late, and inspect.signature would look it up)
        """One answer for each row of a DataFrame, a list of dicts or a table file, in the same order."""
        import pandas as pd

        ask = validate(Ask, {"min_precision": min_precision, "top_k": top_k})
        answers = self.answers(self.read(rows, labels=False, parent=parent_column), ask)
        columns, index = columns_of(ask, self.taxonomy), rows.index if isinstance(rows, pd.DataFrame) else None
        table = pd.DataFrame([cells_of(answer, ask, self.taxonomy) for answer in answers], index, list(columns))
        return table.astype({name: kind for name, kind in columns.items() if kind is float})

    def read(
        self, rows: Rows, *, labels: bool, parent: str | None = None, segment: str | None = None
    ) -> Iterable[Product]:
        """`parent` and `segment` name columns."""
        if not (reader := read_rows(rows, self.columns, labels=labels, root=self.root)):
            return []
        offered = {"image": reader.images, "text": reader.title or (not self.titles and reader.details)}
        if isinstance(rows, str | PathLike) and not any(offered[modality] for modality in self.scorer.reads):
            raise reader.lacks(
                " or ".join(sorted("'title'" if own == "text" else "'image'" for own in self.scorer.reads))
            )
        reader.parent, reader.segment = reader.column(parent), reader.column(segment)
        return reader

    def score(self, batch: Batch, member: str = "") -> Scores:
        scores = self.members[member](batch)
        return Scores(remapping(scores.log_probs), scores.scored) if (remapping := self.manifest.remapping) else scores

    def each_batch[R](
        self, products: Iterable[Product], label: str, work: Callable[[Batch], list[R]], spread: Spread = map
    ) -> Iterator[R]:
        """What `work` makes of each product. `spread` is a `map` that may share the batches out."""
        if spread is map and not self.has_networks:  # a network uses every core by itself
            spread = partial(in_threads, chunk=1, most=LINEAR_THREADS)
        with Progress(label) as progress, seldom_collected():
            for results in spread(lambda some: work(Batch(some)), _batches(products, self.batch_rows)):
                yield from results
                progress.advance(len(results))

    def note(self, batch: Batch, row: int) -> str:
        return batch.note(row, self.scorer.reads, self.titles)

    def offers(self, batch: Batch) -> list[str]:
        """Of a batch that is scored."""
        photos = batch.keys("image") if "image" in self.scorer.reads else [0] * len(batch.products)
        texts = batch.texts if "text" in self.scorer.reads else [("", "")] * len(photos)
        return [offer(photo, *own) for photo, own in zip(photos, texts, strict=True)]

    def believe(self, batch: Batch, scores: Scores, parents: list[Node]) -> tuple[Beliefs, list[bool]]:
        """Also says which rows are more strange than familiar."""
        spans = torch.tensor(self.taxonomy.spans[()]).expand(len(parents), 2)
        if any(parents):
            scores = Scores(below(scores.log_probs, self.taxonomy, parents), scores.scored)
            spans = torch.tensor([self.taxonomy.spans[own] for own in parents])
        weights, (part, rows) = torch.ones(len(parents)), batch.doubtful or (batch, torch.arange(len(parents)))
        if len(rows):
            weights[rows] = familiar(self.readers, [own.familiar(part) for own in self.readers])
        weights[widths(spans) == 1] = 1
        beliefs = self.calibration.believe(scores.top(), self.offers(batch), spans, self.taxonomy, weights)
        return beliefs, (scores.scored & (weights < 0.5)).tolist()

    def answers(self, products: Iterable[Product], ask: Ask = Ask(), spread: Spread = map) -> Iterator[Answer]:  # noqa: B008
        told = {""}
        for answer in self.each_batch(products, "Predicting", lambda batch: self.answer(batch, ask), spread):
            if answer.shortfall not in told:
                told.add(answer.shortfall)
                say(f"{answer.shortfall}, so no new node is safe for such rows. Ask for less, or add --trusted TABLE.")
            yield answer

    def answer_together(self, products: Sequence[Product], ask: Ask) -> list[Answer]:
        """One batch, with no progress shown. A linear model shares a large one among the cores."""
        if self.has_networks or len(products) <= BATCH_ROWS:
            return self.answer(Batch(products), ask)
        parts = in_threads(lambda some: self.answer(Batch(some), ask), chunks(products, BATCH_ROWS), chunk=1)
        return [answer for part in parts for answer in part]

    def _parent(self, named: Node) -> tuple[Node, str]:
        """The deepest node of the tree on that path, and a note if the path leaves the tree."""
        known = path = self.taxonomy.respell(named)[: self.taxonomy.depth]
        while known not in self.taxonomy.spans:
            known = known[:-1]
        return known, UNKNOWN_PARENT_NOTE * (known != path)

    def answer(self, batch: Batch, ask: Ask) -> list[Answer]:
        scores, leaves, precision = self.score(batch), self.taxonomy.leaves, ask.min_precision
        found = {named: self._parent(named) for named in {product.parent for product in batch.products}}
        parents = [found[product.parent][0] for product in batch.products]
        beliefs, strange = self.believe(batch, scores, parents)
        safe = self._safe(batch, scores, beliefs, parents, precision) if precision else [(0, "")] * len(parents)
        best = beliefs.leaves[:, : ask.top_k].tolist()
        chances = beliefs.chances[:, : ask.top_k].double().round(decimals=CONFIDENCE_DIGITS).tolist()
        sizes = {parent: len(range(*self.taxonomy.spans[parent])) for parent, _ in found.values()}
        answers = []
        for row, (product, scored) in enumerate(zip(batch.products, scores.scored.tolist(), strict=True)):
            (parent, astray), note = found[product.parent], self.note(batch, row)
            if astray or strange[row]:
                note = "; ".join(filter(None, [note, astray, STRANGE_NOTE * strange[row]]))
            if not scored:
                answers.append(Answer(product.id, [], note))
                continue
            paths = list(zip(map(leaves.__getitem__, best[row][: sizes[parent]]), chances[row], strict=False))
            # Below the point where a known parent leaves the tree, every node contradicts it.
            depth, shortfall = (len(parent), "") if astray else safe[row]
            answers.append(Answer(product.id, paths, note, paths[0][0][:depth], shortfall))
        return answers

    def _safe(
        self, batch: Batch, scores: Scores, beliefs: Beliefs, parents: list[Node], precision: float
    ) -> list[tuple[int, str]]:
        offers, known = self.offers(batch), [len(parent) for parent in parents]
        along = beliefs.along
        if any(parents):  # the stored scores, and so the evidence, lack rows whose parent the model all but rules out
            spans = torch.tensor([self.taxonomy.spans[own] for own in parents])
            along = along * inside(scores.top().leaves, spans[:, None]).any(1, keepdim=True)
        depths = self.calibration.safe_depths(along, offers, known, precision).tolist()
        kinds = list(zip(offers, known, strict=True))
        why = {kind: self.calibration.shortfall(precision, *kind) for kind in set(kinds)}
        return [
            (depth, why[kind] * (parent not in self.taxonomy.leaf_index))
            for depth, kind, parent in zip(depths, kinds, parents, strict=True)
        ]


def _batches(products: Iterable[Product], most: int) -> Iterator[list[Product]]:
    """The same on any number of ranks, and so the answers are too. Small ones come first, to share a small table."""
    remaining, size = iter(products), FIRST_BATCH_ROWS
    while some := list(islice(remaining, size)):
        yield some
        size = min(2 * size, most)
