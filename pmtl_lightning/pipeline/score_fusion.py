"""A fusion stage's method `scores`: its weights for each set of members, and its cascade."""

from collections.abc import Collection, Iterator, Sequence
from functools import cache, partial
from itertools import starmap
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from pmtl_lightning.catalog import splits
from pmtl_lightning.config import Fusion, Modality
from pmtl_lightning.model.batch import BATCH_ROWS
from pmtl_lightning.model.cascade import Gate, cascaded
from pmtl_lightning.model.fusion import ScoreWeights, fuse_scores, patterns
from pmtl_lightning.model.manifest import reads_of
from pmtl_lightning.model.scorer import Scores
from pmtl_lightning.model.weights import save_weights
from pmtl_lightning.networks.score_fusion import ScoreFusion, branches, shortlist_of
from pmtl_lightning.pipeline.context import Context
from pmtl_lightning.pipeline.scores import record_alone, record_scores
from pmtl_lightning.pipeline.unseen import UNSEEN_FILE, Unseen, stacked
from pmtl_lightning.progress import say
from pmtl_lightning.threads import chunks
from pmtl_lightning.training.folds import FITS, FULL, unseen_scores
from pmtl_lightning.training.gates import choose_gates, verdicts
from pmtl_lightning.training.score_fusion import fit_score_fusion

MOST_ROWS = 30_000  # far more than its few weights need
GATE_ROWS = 20_000
WEIGHTS_FILE = "scores.safetensors"


def fit_scores(context: Context, members: dict[str, Any]) -> dict[str, Any]:
    say(f"{context.step.name}: weighing the scores of {', '.join(members)}")
    fits, budget = _Fits(context, members), cast(Fusion, context.step.settings).shortcuts
    gates = fits.gates(budget) if budget else []
    for modality in sorted(context.step.reads) if len(context.step.reads) > 1 else ():
        if any(own == {modality} for own in fits.reads):
            record_alone(context, modality, partial(fits.score, gates, {modality}), fits.new_rows, "scores.")
    record_scores(context, partial(fits.score, gates, context.step.reads), fits.new_rows, "scores.")
    final = ScoreWeights([fits.network(FULL, pattern) for pattern in range(len(fits.sets))], fits.log_sizes[FULL])
    save_weights(final, context.folder / WEIGHTS_FILE)
    shortcuts = {"gates": gates, "bf16": bool(budget)}
    return {"kind": "fusion", "method": "scores", "files": [WEIGHTS_FILE], "members": members, **shortcuts}


class _Fits:
    """With quick members only, the fusion is fit by folds too, and so has unseen scores for every row."""

    def __init__(self, context: Context, members: dict[str, Any]) -> None:
        self.context, rows, taxonomy = context, context.prepared.rows, context.taxonomy
        self.unseen = [Unseen.load(context.job.folder.stage(name) / UNSEEN_FILE) for name in members]
        self.reads, self.sets, self.groups = (
            list(map(reads_of, members.values())),
            patterns(members),
            branches(taxonomy),
        )
        self.by_folds = splits.TRAIN in context.step.fit_on
        self.new_rows = range(len(rows)) if self.by_folds else context.unspent
        self.omitted_by = np.where([row.side in context.step.fit_on for row in rows], context.fits, FULL)
        leaves = np.array([taxonomy.leaf_index.get(row.label, -1) if row.side != splits.TEST else -1 for row in rows])
        # A row must not find its own label counted in its leaf's size.
        counted = (leaves[(leaves >= 0) & (context.fits != fit)] for fit in range(FITS))
        self.log_sizes = [torch.from_numpy(np.bincount(own, minlength=len(taxonomy.leaves))).log1p() for own in counted]
        self.leaves, self.examples, self.network = leaves, cache(self._examples), cache(self._network)

    def _scored_by(self, members: Sequence[int], rows: np.ndarray) -> np.ndarray:
        return rows[np.all([np.isin(rows, self.unseen[member].rows) for member in members], 0)]

    def _examples(self, pattern: int) -> tuple[np.ndarray, list[Tensor]]:
        context, members = self.context, self.sets[pattern]
        # A leaf whose rows are all in one fold is unknown to the fit that scored them, as no leaf is to the final one.
        known = np.stack(self.log_sizes) > 0
        taught = np.array([row for row, leaf in context.targets.items() if known[context.fits[row], leaf]], int)
        taught = np.random.default_rng(context.seed).permutation(self._scored_by(members, taught))[:MOST_ROWS]
        order = taught[np.argsort(context.fits[taught], kind="stable")]

        def part(fold: int, batch: np.ndarray) -> list[Tensor]:
            tops, log_sizes = [self.unseen[member].top(batch)[:2] for member in members], self.log_sizes[fold]
            shortlist = shortlist_of(tops, self.groups, log_sizes)
            hits = shortlist.candidates == torch.from_numpy(self.leaves[batch])[:, None]
            return [shortlist.features, hits, log_sizes[shortlist.candidates] > 0, shortlist.outside()]

        marks = torch.zeros(0, 1, dtype=torch.bool)
        nothing = [torch.zeros(0, 1, 3 * len(members) + 1), marks, marks, torch.zeros(0)]
        return self.omitted_by[order], stacked(
            starmap(part, _batches_by_fold(order, context.fits)), len(order)
        ) or nothing

    def _network(self, fit: int, pattern: int) -> ScoreFusion:
        omitted_by, tensors = self.examples(pattern)
        features, hits, known, outside = (tensor[omitted_by != fit] for tensor in tensors)
        with torch.enable_grad():
            return fit_score_fusion(len(self.sets[pattern]), features, hits, known, outside, self.context.seed)

    def fused(self, members: Sequence[int], rows: Sequence[int]) -> Tensor:
        def log_probs(fold: int, own: np.ndarray) -> Tensor:
            tops, network = (
                {member: self.unseen[member].top(own) for member in members},
                partial(self.network, fold if self.by_folds else FULL),
            )
            return fuse_scores(tops, self.sets, network, self.groups, self.log_sizes[fold]).log_probs

        return unseen_scores(log_probs, rows, self.context.fits)

    def score(self, gates: list[Gate], reads: Collection[Modality], rows: Sequence[int]) -> Scores:
        """As the stored model would score these rows, if they had only what is in `reads`."""
        usable = [member for member, own in enumerate(self.reads) if own.issubset(reads)]

        def score(members: Sequence[int] | None, places: Tensor) -> Scores:
            own = [rows[place] for place in places.tolist()]
            has = reads if members is None else ["text"]
            scored = [any(self.context.prepared.rows[row].has(cast(Modality, kind)) for kind in has) for row in own]
            return Scores(self.fused(members or usable, own), torch.tensor(scored))

        return cascaded(len(rows), [gate for gate in gates if set(gate.members) < set(usable)], score)

    def gates(self, budget: float) -> list[Gate]:
        tiers = [own for own in reversed(self.sets[1:]) if all(self.reads[member] == {"text"} for member in own)]
        rows = np.array([row for row in self.new_rows if self.leaves[row] >= 0], int)
        rows = self._scored_by(self.sets[0], rows)
        if not (tiers and len(rows)):
            return []

        def part(some: list[int]) -> list[Tensor]:
            whole, targets = self.fused(self.sets[0], some), torch.from_numpy(self.leaves[some])
            return [verdicts(own, whole, targets) for own in (*(self.fused(own, some) for own in tiers), whole)]

        sample = self.context.sample(rows.tolist(), GATE_ROWS)
        found = stacked(map(part, chunks(sample, BATCH_ROWS)), len(sample))
        gates, going = choose_gates(tiers, found, budget), torch.ones(len(sample), dtype=torch.bool)
        for gate in gates:
            going &= found[tiers.index(list(gate.members))][:, 0] < gate.threshold
        say(f"{self.context.step.name}: {going.float().mean():.0%} of rows need all members in prediction")
        return gates


def _batches_by_fold(rows: np.ndarray, folds: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    for fold in np.unique(folds[rows]):
        own = rows[folds[rows] == fold]
        yield from ((int(fold), own[start : start + BATCH_ROWS]) for start in range(0, len(own), BATCH_ROWS))
