"""A fusion stage: fit each of its methods on the members' unseen scores or features. Its own model is the first."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from pmtl_lightning.catalog import splits
from pmtl_lightning.config import Fusion, Modality
from pmtl_lightning.errors import InputError
from pmtl_lightning.files import link_or_copy, write_json
from pmtl_lightning.graph import Step
from pmtl_lightning.model.folder import CALIBRATION_FILE
from pmtl_lightning.model.fusion import ScoreWeights, fuse_features, fuse_scores, mean_of, patterns
from pmtl_lightning.model.scorer import Scores
from pmtl_lightning.model.weights import save_weights
from pmtl_lightning.networks.feature_fusion import FeatureFusion
from pmtl_lightning.networks.score_fusion import ScoreFusion, branches, gather_evidence
from pmtl_lightning.pipeline.context import BATCH_ROWS, Context, ScoreRows
from pmtl_lightning.pipeline.features import features_of
from pmtl_lightning.pipeline.members import described_inputs, encoders_of, store_with_members
from pmtl_lightning.pipeline.run_folder import METRICS_FILE, Record
from pmtl_lightning.pipeline.unseen import UNSEEN_FILE, Unseen, unseen_alone
from pmtl_lightning.progress import say
from pmtl_lightning.training.batches import Schedule
from pmtl_lightning.training.flat import FusionModule
from pmtl_lightning.training.folds import FITS, FULL, unseen_scores
from pmtl_lightning.training.score_fusion import fit_score_fusion

Candidates = dict[str, dict[str, Any]]

CANDIDATES_FILE = "candidates.json"
MOST_ROWS = 30_000  # far more than the score fusion's few weights need


def build(context: Context) -> Record:
    settings = cast(Fusion, context.step.settings)
    members = described_inputs(context)
    neural = _NeuralFusions(context, settings, members) if set(settings.methods) != {"scores"} else None
    candidates: Candidates = {}
    for method in dict.fromkeys(settings.methods):
        if neural and method != "scores":
            candidates.update(neural.fit(method))
        else:
            candidates[method] = context.solve(lambda alone: _fit_scores(alone, members))

    def store() -> Record:
        write_json(context.folder / CANDIDATES_FILE, candidates)
        first = next(iter(candidates))
        return adopt(context, context.folder, first, candidates[first])

    return context.ranks.on_first(store)


def adopt(context: Context, fusion_folder: Path, name: str, description: dict[str, Any]) -> Record:
    """Make one of a fusion stage's candidates the model of the stage at hand."""
    for file in (UNSEEN_FILE, METRICS_FILE, CALIBRATION_FILE, *map(unseen_alone, context.step.reads)):
        if (fusion_folder / f"{name}.{file}").exists():
            link_or_copy(fusion_folder / f"{name}.{file}", context.folder / file)
    if fusion_folder != context.folder:
        for file in description["files"]:
            link_or_copy(fusion_folder / file, context.folder / file)
    return store_with_members(context, description)


def _fit_scores(context: Context, members: dict[str, Any]) -> dict[str, Any]:
    say(f"{context.step.name}: weighing the scores of {', '.join(members)}")
    folder, rows, taxonomy = context.job.folder, context.prepared.rows, context.taxonomy
    unseen = [Unseen.load(folder.stage(name) / UNSEEN_FILE) for name in members]
    graph = {name: Step.from_record(name, folder.finished(name) or {}) for name in members}
    sets, groups = patterns([graph[name].reads for name in members]), branches(taxonomy)
    # With quick members only, the fusion is fit by folds too, and so has unseen scores for every row.
    by_folds = splits.TRAIN in context.step.fit_on
    fits = np.where([row.side in context.step.fit_on for row in rows], context.fits, FULL)
    leaf_of = np.array([taxonomy.leaf_index.get(row.label, -1) if row.side != splits.TEST else -1 for row in rows])
    # A row must not find its own label counted in its leaf's size.
    log_sizes = [
        torch.from_numpy(
            np.bincount(leaf_of[(leaf_of >= 0) & (context.fits != fit)], minlength=len(taxonomy.leaves))
        ).log1p()
        for fit in range(FITS)
    ]

    @cache
    def examples(pattern: int) -> tuple[np.ndarray, list[Tensor]]:
        # A leaf whose rows are all in one fold is unknown to the fit that scored them, as no leaf is to the final one.
        known = np.stack(log_sizes) > 0
        taught = np.array([row for row, leaf in context.targets.items() if known[context.fits[row], leaf]], int)
        taught = taught[torch.stack([unseen[member].top(taught).scored for member in sets[pattern]]).all(0).numpy()]
        taught = np.random.default_rng(context.seed).permutation(taught)[:MOST_ROWS]
        parts = [_blank_examples(len(sets[pattern]))] if not len(taught) else []
        order = []
        for fold, batch in _batches_by_fold(taught, context.fits):
            evidence = gather_evidence(
                [unseen[member].top(batch)[:2] for member in sets[pattern]], groups, log_sizes[fold]
            )
            hits = evidence.candidates == torch.tensor([context.targets[row] for row in batch])[:, None]
            parts.append((evidence.features, hits, log_sizes[fold][evidence.candidates] > 0, evidence.outside()))
            order += batch.tolist()
        return fits[order], [torch.cat(part) for part in zip(*parts, strict=True)]

    @cache
    def network(fit: int, pattern: int) -> ScoreFusion:
        omitted_by, tensors = examples(pattern)
        features, hits, known, outside = (tensor[omitted_by != fit] for tensor in tensors)
        with torch.enable_grad():
            return fit_score_fusion(len(sets[pattern]), features, hits, known, outside, context.seed)

    def score(reads: frozenset[Modality], some: Sequence[int]) -> Scores:
        def log_probs(fold: int, rows: np.ndarray) -> Tensor:
            tops = [own.top(rows) for own in unseen]
            tops = [
                top._replace(scored=top.scored & (graph[name].reads <= reads))
                for name, top in zip(members, tops, strict=True)
            ]
            return fuse_scores(
                tops, sets, partial(network, fold if by_folds else FULL), groups, log_sizes[fold]
            ).log_probs

        scored = torch.tensor([any(map(rows[row].has, reads)) for row in some])
        return Scores(unseen_scores(log_probs, some, context.fits), scored)

    new_rows = range(len(rows)) if by_folds else context.unspent
    for alone in (graph[list(members)[own[0]]].reads for own in sets[1:]):
        context.report_alone(min(alone), partial(score, alone), new_rows, "scores.")
    context.report(partial(score, context.step.reads), new_rows, "scores.")
    final = ScoreWeights([network(FULL, pattern) for pattern in range(len(sets))], log_sizes[FULL])
    save_weights(final, context.folder / "scores.safetensors")
    return {"kind": "fusion", "method": "scores", "files": ["scores.safetensors"], "members": members}


def _blank_examples(members: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    marks = torch.zeros(0, 1, dtype=torch.bool)
    return torch.zeros(0, 1, 3 * members + 1), marks, marks, torch.zeros(0)


def _batches_by_fold(rows: np.ndarray, folds: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    for fold in np.unique(folds[rows]):
        own = rows[folds[rows] == fold]
        yield from ((int(fold), own[start : start + BATCH_ROWS]) for start in range(0, len(own), BATCH_ROWS))


class _NeuralFusions:
    """Fusions of features, over those members that are extractors."""

    def __init__(self, context: Context, settings: Fusion, members: dict[str, Any]) -> None:
        self.context, self.settings = context, settings
        self.members = {name: own for name, own in members.items() if own["kind"] == "extractor"}
        if not self.members:
            raise InputError(
                f"{context.step.name} can fuse only scores: none of its inputs is a text or an image stage."
            )
        self.unseen = [Unseen.load(context.job.folder.stage(name) / UNSEEN_FILE) for name in self.members]
        encoders = encoders_of(context, self.members)
        self.features = [features_of(context, encoder, [*context.spans, *context.unspent]) for encoder in encoders]
        rows = np.array(list(context.spans), int)
        self.rows = rows[torch.stack([own.present(rows) for own in self.features]).all(0).numpy()]
        context.require(self.rows.tolist())
        self.spans = torch.tensor([context.spans[row] for row in self.rows])

    def _fetch(self, picks: np.ndarray) -> dict[str, Tensor]:
        return {
            "features": torch.cat([own.read(self.rows[picks]) for own in self.features], 1),
            "spans": self.spans[picks],
        }

    def _alone(self, rows: Sequence[int]) -> list[Scores]:
        """A frozen member's stored head was refit on these rows, so its part comes from its unseen scores."""
        return [own.scores(rows, len(self.context.taxonomy.leaves)) for own in self.unseen]

    def _scorer(self, networks: list[FeatureFusion]) -> ScoreRows:
        return lambda rows: fuse_features(
            networks, [(own.read(rows), own.present(rows)) for own in self.features], self._alone(rows)
        )

    def _report(self, networks: list[FeatureFusion], prefix: str) -> None:
        reads: list[Modality] = [own["reads"] for own in self.members.values()]

        def score(modality: Modality, rows: Sequence[int]) -> Scores:
            return mean_of([scores for scores, own in zip(self._alone(rows), reads, strict=True) if own == modality])

        for modality in sorted(set(reads)) if len(set(reads)) > 1 else ():
            self.context.report_alone(modality, partial(score, modality), self.context.unspent, prefix)
        self.context.report(self._scorer(networks), prefix=prefix, reads=set(reads))

    def fit(self, method: str) -> Candidates:
        """One candidate of the first seed alone, and one of all the seeds together."""
        context, settings, networks, files = self.context, self.settings, [], []
        for number in range(1, settings.seeds + 1):
            torch.manual_seed(context.seed + number)
            network = FeatureFusion(
                method, [own.width for own in self.features], len(context.taxonomy.leaves), settings
            )
            module = FusionModule(network, settings, Schedule.of(settings, context.seed + number, len(self.rows)))
            context.train(module, self._fetch, self._scorer([network]), f"{method}-{number}")
            networks.append(network)
            files.append(f"{method}-{number}.safetensors")
            if context.ranks.first:
                save_weights(network, context.folder / files[-1])
        candidates = {}
        for count in sorted({1, settings.seeds}):
            name = method if count == 1 else f"{method}-x{count}"
            self._report(networks[:count], f"{name}.")
            described = {"method": method, "files": files[:count], "settings": settings.model_dump(mode="json")}
            candidates[name] = {"kind": "fusion", **described, "members": self.members}
        return candidates
