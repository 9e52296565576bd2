"""What a stage is given to work with, and the steps that stages share."""

import math
import random
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import torch
from torch import Tensor

from pmtl_lightning.catalog import splits
from pmtl_lightning.catalog.pixels import PIXELS_FILE, read_pixels, squares_of, write_pixels
from pmtl_lightning.catalog.prepared import Prepared
from pmtl_lightning.catalog.row import Row
from pmtl_lightning.catalog.seen import digests_of, load_seen, save_seen
from pmtl_lightning.config import Modality, Trained
from pmtl_lightning.errors import InputError
from pmtl_lightning.evaluation.metrics import Outcome, judge, summarise
from pmtl_lightning.files import digest, digest_files, locked, write_json
from pmtl_lightning.graph import Step, is_quick
from pmtl_lightning.model.folder import MEMBERS
from pmtl_lightning.model.manifest import Manifest
from pmtl_lightning.model.remapping import Remapping
from pmtl_lightning.model.scorer import Scores
from pmtl_lightning.pipeline.calibrating import calibrate
from pmtl_lightning.pipeline.job import Job
from pmtl_lightning.pipeline.pretrained import cached_weights
from pmtl_lightning.pipeline.run_folder import METRICS_FILE, Record
from pmtl_lightning.pipeline.start import Start
from pmtl_lightning.pipeline.unseen import UNSEEN_FILE, Unseen, unseen_alone
from pmtl_lightning.progress import Progress, say
from pmtl_lightning.taxonomy import Node, Taxonomy
from pmtl_lightning.training import familiarity
from pmtl_lightning.training.batches import Fetch, Schedule
from pmtl_lightning.training.callbacks import Journal
from pmtl_lightning.training.folds import unseen_fits
from pmtl_lightning.training.module import StageModule
from pmtl_lightning.training.ranks import Ranks
from pmtl_lightning.training.tracking import Tracker
from pmtl_lightning.training.trainer import fit

ScoreRows = Callable[[Sequence[int]], Scores]

BATCH_ROWS = 256
# A training curve is for watching, so it makes do with a sample: this share of an epoch, or this many rows.
CURVE_SHARE = 0.02
CURVE_ROWS = 256
ALONE_ROWS = 6000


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

    def solve(self, work: Callable[["Context"], Record]) -> Record:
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

    def train(self, module: StageModule, fetch: Fetch, score: ScoreRows, part: str = "") -> None:
        """`part` names one of several trainings in this stage."""
        name, tracker = (
            (f"{self.step.name}, {part}", self.tracker.under(part)) if part else (self.step.name, self.tracker)
        )
        checkpoint, machine = self.folder / f"{part or 'training'}.ckpt", self.job.config.machine
        accuracy = self._curve_accuracy(score)
        journal = Journal(name, module, checkpoint, machine.checkpoint_seconds, self.ranks, tracker, accuracy)
        self.seconds_before.append(journal.seconds_before)
        fit(journal, fetch, machine)

    def own_batches(self, rows: Sequence[int], doing: str) -> Iterator[Sequence[int]]:
        """This rank's share of the rows, a batch at a time."""
        own = self.ranks.share(rows)
        with Progress(f"{self.step.name}, {doing}", len(own)) as progress:
            for start in range(0, len(own), BATCH_ROWS):
                yield (batch := own[start : start + BATCH_ROWS])
                progress.advance(len(batch))

    def assess(self, rows: Sequence[int], score: ScoreRows) -> dict[str, Any]:
        """The rows' metrics. The ranks share the work."""
        outcomes = [
            outcome for batch in self.own_batches(rows, "scoring") for outcome in self._judge(batch, score(batch))
        ]
        return summarise(self.ranks.gather(outcomes), self.taxonomy)

    def _judge(self, rows: Sequence[int], scores: Scores) -> list[Outcome]:
        return judge(scores, [self.prepared.rows[row].label for row in rows], self.taxonomy)

    def _curve_accuracy(self, score: ScoreRows) -> Callable[[], float | None]:
        rows = [row for row in self.unspent if self.prepared.rows[row].side in splits.HELD_OUT]
        random.Random(self.seed).shuffle(rows)
        rows = sorted(rows[: max(CURVE_ROWS, round(CURVE_SHARE * len(self.spans)))])
        return lambda: self.assess(rows, score)["leaf_accuracy"]

    def report(
        self, score: ScoreRows, rows: Sequence[int] | None = None, prefix: str = "", reads: Collection[Modality] = ()
    ) -> None:
        """Store the model's scores for rows that are new to it, their metrics, and the calibration that they give."""
        outcomes: dict[str, list[Outcome]] = {"held-out": []}
        if self.prepared.on([splits.TEST]):
            outcomes["test"] = []
        wanted = self.unspent if rows is None else rows

        def batches() -> Iterator[tuple[Sequence[int], Scores]]:
            for name, sides in (("held-out", splits.HELD_OUT), ("", [splits.TRAIN]), ("test", [splits.TEST])):
                own = [row for row in wanted if self.prepared.rows[row].side in sides]
                for batch in self.own_batches(sorted(own, key=self.fits.__getitem__), "scoring"):
                    yield batch, (scores := score(batch))
                    if name:
                        outcomes[name] += self._judge(batch, scores)

        unseen = Unseen.joined(self.ranks.gather([Unseen.share_of(batches(), len(wanted))]))
        metrics = {name: summarise(self.ranks.gather(own), self.taxonomy) for name, own in outcomes.items()}
        if self.ranks.first:
            unseen.save(self.folder / (prefix + UNSEEN_FILE))
            write_json(self.folder / (prefix + METRICS_FILE), metrics)
            calibrate(self.folder, prefix, self.prepared.rows, self.taxonomy, reads or self.step.reads)

    def report_alone(self, modality: Modality, score: ScoreRows, rows: Sequence[int], prefix: str) -> None:
        """Store a fusion's scores from one modality, before `report` calibrates it."""
        own = [row for row in rows if self.prepared.rows[row].side != splits.TEST]
        own = sorted(own, key=self.fits.__getitem__)[:ALONE_ROWS]  # few folds, since each costs a fit
        batches = ((batch, score(batch)) for batch in self.own_batches(own, "scoring"))
        unseen = Unseen.joined(self.ranks.gather([Unseen.share_of(batches, len(own))]))
        if self.ranks.first:
            unseen.save(self.folder / (prefix + unseen_alone(modality)))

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

    def store(
        self, description: dict[str, Any], hub_repository: str | None = None, remapping: Remapping | None = None
    ) -> Record:
        """Make the folder, which holds the weights already, a model. Returns what goes into the stage's marker."""
        titles = any(row.title for row in self.prepared.rows)
        data, taught = self.job.data, Counter(self.targets.values())
        sizes = [taught[leaf] for leaf in range(len(self.taxonomy.leaves))]
        for parent in self.step.inputs if not self.step.depth else ():  # a fusion knows what its members learnt
            theirs = Manifest.load(self.job.folder.stage(parent)).sizes
            sizes = list(map(max, sizes, theirs))
        root = (
            None if "@" in urlsplit(data.root or "").netloc else data.root
        )  # a model travels, and a password must not
        Manifest(self.taxonomy, data.columns, description, titles, root, sizes, remapping).save(self.folder)
        seen = digests_of((self.prepared.rows[row] for row in self.spans), self.step.reads)
        teachers = [self.job.folder.stage(name) for name in self.step.inputs]
        if self.start and (remapping or not is_quick(self.step.settings)):
            teachers.append(self.start.folder)
        save_seen(self.folder, seen.union(*map(load_seen, teachers)))
        # The unseen scores are among these files, and the inputs' outputs stand for the members' copies.
        weights = sorted(
            path for path in self.folder.rglob("*.safetensors") if MEMBERS not in path.relative_to(self.folder).parts
        )
        inputs = [(self.job.folder.finished(name) or {})["output"] for name in self.step.parents]
        output = digest([digest_files(*weights), description, inputs])
        pretrained = self.start.pretrained if self.start else cached_weights(filter(None, [hub_repository]))
        return {"output": output, "pretrained": pretrained}
