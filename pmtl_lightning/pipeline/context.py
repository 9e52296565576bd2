"""What a stage is given to work with, and the steps that stages share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from pmtl_lightning.catalog import splits
from pmtl_lightning.catalog.pixels import read_pixels, write_pixels
from pmtl_lightning.catalog.prepared import Prepared
from pmtl_lightning.evaluation.metrics import Outcome, judge, summarise
from pmtl_lightning.files import digest, write_json
from pmtl_lightning.model.scorer import Scores
from pmtl_lightning.pipeline.job import Job
from pmtl_lightning.pipeline.run_folder import METRICS_FILE
from pmtl_lightning.progress import Progress
from pmtl_lightning.recipes import Step
from pmtl_lightning.taxonomy import Taxonomy
from pmtl_lightning.training.ranks import Ranks

ScoreRows = Callable[[Sequence[int]], Scores]

BATCH_ROWS = 64
UNSEEN_FILE = "unseen.safetensors"
UNSEEN_LEAVES = 32


@dataclass(frozen=True)
class Context:
    job: Job
    step: Step
    ranks: Ranks

    @property
    def folder(self) -> Path:
        return self.job.folder.partial(self.step.name)

    @cached_property
    def prepared(self) -> Prepared:
        return Prepared.load(self.job.folder.stage("prepare"))

    @cached_property
    def seed(self) -> int:
        """Each stage has randomness of its own."""
        return int(digest([self.job.config.seed, self.step.name])[:8], 16)

    def pixels(self, size: int) -> np.ndarray:
        """The photo of each prepared row."""
        rows, cache = self.prepared.rows, self.job.folder.cache
        photos = digest([row.photo for row in rows])
        path = cache / f"pixels-{photos}-{size}.bin"

        def ensure() -> None:
            if not path.exists():
                for outdated in cache.glob("*pixels-*"):
                    if photos not in outdated.name or f"-{size}.bin" in outdated.name:
                        outdated.unlink(missing_ok=True)
                write_pixels(path, self.job.config.data, rows, size)

        self.ranks.on_first(ensure)
        return read_pixels(path, size)

    def own_batches(self, rows: Sequence[int], doing: str) -> Iterator[Sequence[int]]:
        """This rank's share of the rows, a batch at a time."""
        own = self.ranks.share(rows)
        with Progress(f"{self.step.name}, {doing}", len(own)) as progress:
            for start in range(0, len(own), BATCH_ROWS):
                yield (batch := own[start : start + BATCH_ROWS])
                progress.advance(len(batch))

    def assess(
        self, rows: Sequence[int], score: ScoreRows, taxonomy: Taxonomy
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The rows' metrics, and the best few scores of each scored row. The ranks share the work."""
        outcomes: list[Outcome] = []
        best: list[tuple[np.ndarray, ...]] = []
        for batch in self.own_batches(rows, "scoring"):
            scores = score(batch)
            outcomes += judge(scores, [self.prepared.rows[row].label for row in batch], taxonomy)
            top = scores.log_probs.topk(min(UNSEEN_LEAVES, len(taxonomy.leaves)))
            best.append(
                tuple(part[scores.scored].numpy() for part in (torch.tensor(batch), top.indices.int(), top.values))
            )
        parts = [torch.from_numpy(np.concatenate(part)) for part in zip(*self.ranks.gather(best), strict=True)]
        return summarise(self.ranks.gather(outcomes), taxonomy), dict(
            zip(("rows", "leaves", "log_probs"), parts, strict=False)
        )

    def report(self, score: ScoreRows, taxonomy: Taxonomy) -> None:
        """Store the finished model's metrics, and its scores for the held-out rows, which it was not fit on."""
        held_out, unseen = self.assess(self.prepared.on(splits.HELD_OUT), score, taxonomy)
        metrics = {"held-out": held_out}
        if test_rows := self.prepared.on([splits.TEST]):
            metrics["test"] = self.assess(test_rows, score, taxonomy)[0]
        if self.ranks.first:
            save_file(unseen, self.folder / UNSEEN_FILE)
            write_json(self.folder / METRICS_FILE, metrics)
