"""What a stage is given to work with, and the steps that stages share."""

import math
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pmtl_lightning.catalog import splits
from pmtl_lightning.catalog.pixels import PIXELS_FILE, read_pixels, squares_of, write_pixels
from pmtl_lightning.catalog.prepared import Prepared
from pmtl_lightning.catalog.row import Row
from pmtl_lightning.config import Trained
from pmtl_lightning.errors import InputError
from pmtl_lightning.files import digest, locked
from pmtl_lightning.graph import Step
from pmtl_lightning.pipeline.job import Job
from pmtl_lightning.pipeline.run_folder import Record
from pmtl_lightning.pipeline.start import Start
from pmtl_lightning.progress import say
from pmtl_lightning.taxonomy import Node, Taxonomy
from pmtl_lightning.training import familiarity
from pmtl_lightning.training.batches import Schedule
from pmtl_lightning.training.folds import unseen_fits
from pmtl_lightning.training.ranks import Ranks
from pmtl_lightning.training.tracking import Tracker


@dataclass(frozen=True)
class Context:
    job: Job
    step: Step
    ranks: Ranks
    tracker: Tracker
    held: ExitStack
    seconds_before: list[float] = field(default_factory=list)  # of each training, in attempts that were cut off

    @property
    def folder(self) -> Path:
        return self.job.folder.partial(self.step.name)

    @cached_property
    def prepared(self) -> Prepared:
        return Prepared.load(self.job.folder.stage("prepare"))

    @cached_property
    def taxonomy(self) -> Taxonomy:
        """The tree, cut at this stage's depth."""
        return self.prepared.taxonomy.cut(self.step.depth) if self.step.depth else self.prepared.taxonomy

    @cached_property
    def start(self) -> Start | None:
        """An earlier run's stage, whose weights this one begins with."""
        return Start.of((self.job.folder.unfinished(self.step.name) or {}).get("start"))

    def schedule(self, full: Schedule) -> Schedule:
        """Shorter where the weights have learnt most of these rows already."""
        if not self.start:
            return full
        say(f"{self.step.name}: starts from {self.start.folder}, for {self.start.share:.0%} of the steps")
        return replace(full, steps=math.ceil(full.steps * self.start.share))

    @cached_property
    def seed(self) -> int:
        """Each stage has randomness of its own."""
        return self.seed_of(self.step.name)

    def seed_of(self, purpose: str) -> int:
        config = self.job.config
        return int(digest([config.seed, purpose, *[config.repeat] * bool(config.repeat)])[:8], 16)

    @cached_property
    def fits(self) -> np.ndarray:
        """For each row, which of a quick model's fits has not seen it."""
        return unseen_fits([row.fold for row in self.prepared.rows])

    def solve(self, work: Callable[[Context], Record]) -> Record:
        """Do a quick fit in the first process, while the others wait."""
        alone = self if self.ranks.size == 1 else replace(self, ranks=Ranks(self.ranks.device))
        return self.ranks.on_first(lambda: work(alone))

    def readable(self, rows: Sequence[int]) -> Tensor:
        """Which of the rows have something that this stage reads."""
        return torch.tensor([any(map(self.prepared.rows[row].has, self.step.reads)) for row in rows], dtype=torch.bool)

    @cached_property
    def spans(self) -> dict[int, tuple[int, int]]:
        """The rows that this stage is fit on, each with the span of leaves that its label allows."""
        rows, depth, spans = self.prepared.on(self.step.fit_on), self.taxonomy.depth, self.taxonomy.spans
        if self.shots:
            rows = self._few(self.shots)
        labels = (
            (row, self.prepared.rows[row].label[:depth])
            for row, ok in zip(rows, self.readable(rows).tolist(), strict=True)
            if ok
        )
        return {row: spans[label] for row, label in labels if label in spans}

    @property
    def shots(self) -> int | None:
        return self.step.settings.shots if isinstance(self.step.settings, Trained) else None

    def _few(self, shots: int) -> list[int]:
        """So many training rows of each leaf: the same ones for every level, and for every recipe."""
        rows = self.prepared.on([splits.TRAIN])
        random.Random(self.seed_of("shots")).shuffle(rows)
        by_leaf: dict[Node, list[int]] = {leaf: [] for leaf in self.prepared.taxonomy.leaves}
        for row, readable in zip(rows, self.readable(rows).tolist(), strict=True):
            if readable and (label := self.prepared.rows[row].label) in by_leaf:
                by_leaf[label].append(row)
        return sorted(row for own in by_leaf.values() for row in own[:shots])

    @cached_property
    def targets(self) -> dict[int, int]:
        """Those of `spans` whose label leaves only one leaf, each with that leaf."""
        return {row: start for row, (start, end) in self.spans.items() if end - start == 1}

    def require(self, rows: Collection[int]) -> None:
        if not rows:
            sides = " or ".join(self.step.fit_on)
            raise InputError(
                f"{self.step.name} has nothing to learn from: no {sides} row has both a label and what it reads."
            )

    @cached_property
    def unspent(self) -> list[int]:
        """The rows for which this stage's model has unseen scores, test rows among them."""
        rows: Iterator[tuple[int, Row]] = enumerate(self.prepared.rows)
        if self.shots:  # the training rows that it passed over are of no use to anyone
            rows = ((index, row) for index, row in rows if row.side != splits.TRAIN or index in self.spans)
        return [index for index, row in rows if row.side not in self.step.spent]

    def cache_entry(self, name: str) -> Path:
        """A folder in the cache, which stays there until this stage ends."""
        self.ranks.on_first(lambda: self.held.enter_context(self.job.cache.using(name)))
        entry = self.job.cache.path / name
        if not entry.exists():
            raise InputError(f"Not every node sees {entry.parent}. Put machine.cache on a shared disk.")
        return entry

    def pixels(self, size: int) -> np.ndarray:
        """The photo of each prepared row."""
        rows = self.prepared.rows
        entry, cache = self.cache_entry(f"pixels-{digest([size, [row.photo for row in rows]])}"), self.job.cache

        def ensure() -> None:
            with locked(entry / "lock", "Another job is decoding these photos. Waiting for it."):
                if not (entry / PIXELS_FILE).exists():
                    squares = squares_of(self.job.origins, rows, size, cache.pixel_entries())
                    cache.make_room(len(rows) * size * size * 3, "The decoded photos")
                    write_pixels(entry, rows, size, squares)

        self.ranks.on_first(ensure)
        return read_pixels(entry, size)

    def sample(self, rows: Sequence[int], most: int) -> list[int]:
        """Drawn at random, since a table may be sorted by category, and from few folds, since each costs a fit."""
        drawn = np.random.default_rng(self.seed).permutation(np.array(rows, int))
        drawn = np.sort(drawn[np.argsort(self.fits[drawn], kind="stable")[:most]])
        return list(drawn[np.argsort(self.fits[drawn], kind="stable")].tolist())

    @cached_property
    def familiar_sample(self) -> list[int]:
        """Rows that show what the features of this catalog's new products look like."""
        rows = [row for row in self.unspent if self.prepared.rows[row].side != splits.TEST]
        drawn = [row for row, readable in zip(rows, self.readable(rows).tolist(), strict=True) if readable]
        random.Random(self.seed).shuffle(drawn)
        # Rows that an update added may be the only ones of their kind.
        first_added = self.job.origins[1].first if len(self.job.origins) > 1 else math.inf
        added = [row for row in self.spans if self.prepared.rows[row].number >= first_added][
            -familiarity.MOST_ROWS // 2 :
        ]
        return sorted(list(dict.fromkeys(added + drawn))[: familiarity.MOST_ROWS])
