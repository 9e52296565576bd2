"""A fusion stage: fit each of its methods on the members' unseen scores or features. Its own model is the first."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from pmtl_lightning.config import Fusion, Modality
from pmtl_lightning.errors import InputError
from pmtl_lightning.files import link_or_copy, write_json
from pmtl_lightning.model.folder import CALIBRATION_FILE
from pmtl_lightning.model.fusion import fuse_features, mean_of
from pmtl_lightning.model.scorer import Scores
from pmtl_lightning.model.weights import save_weights
from pmtl_lightning.networks.feature_fusion import FeatureFusion
from pmtl_lightning.pipeline.context import Context
from pmtl_lightning.pipeline.features import features_of
from pmtl_lightning.pipeline.members import described_inputs, encoders_of, store_with_members
from pmtl_lightning.pipeline.run_folder import METRICS_FILE, Record
from pmtl_lightning.pipeline.score_fusion import fit_scores
from pmtl_lightning.pipeline.scores import ScoreRows, record_alone, record_scores
from pmtl_lightning.pipeline.training import train
from pmtl_lightning.pipeline.unseen import UNSEEN_FILE, Unseen, unseen_alone
from pmtl_lightning.training.batches import Schedule
from pmtl_lightning.training.flat import FusionModule

Candidates = dict[str, dict[str, Any]]

CANDIDATES_FILE = "candidates.json"


def build(context: Context) -> Record:
    settings = cast(Fusion, context.step.settings)
    members = described_inputs(context)
    neural = _NeuralFusions(context, settings, members) if set(settings.methods) != {"scores"} else None
    candidates: Candidates = {}
    for method in dict.fromkeys(settings.methods):
        if neural and method != "scores":
            candidates.update(neural.fit(method))
        else:
            candidates[method] = context.solve(lambda alone: fit_scores(alone, members))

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
            record_alone(self.context, modality, partial(score, modality), self.context.unspent, prefix)
        record_scores(self.context, self._scorer(networks), prefix=prefix, reads=set(reads))

    def fit(self, method: str) -> Candidates:
        """One candidate of the first seed alone, and one of all the seeds together."""
        context, settings, networks, files = self.context, self.settings, [], []
        for number in range(1, settings.seeds + 1):
            torch.manual_seed(context.seed + number)
            network = FeatureFusion(
                method, [own.width for own in self.features], len(context.taxonomy.leaves), settings
            )
            module = FusionModule(network, settings, Schedule.of(settings, context.seed + number, len(self.rows)))
            train(context, module, self._fetch, self._scorer([network]), f"{method}-{number}")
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
