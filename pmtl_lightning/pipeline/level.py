"""A level stage: train one more level on its frozen ancestors, and store the chain so far as a model."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from pmtl_lightning.config import Level
from pmtl_lightning.model.chain import load_levels, new_level, save, score_pixels
from pmtl_lightning.model.model import Manifest
from pmtl_lightning.model.scorer import Scores
from pmtl_lightning.networks.chain import Chain
from pmtl_lightning.pipeline.context import Context
from pmtl_lightning.pipeline.features import features_of
from pmtl_lightning.pipeline.run_folder import Record
from pmtl_lightning.progress import say
from pmtl_lightning.training.batches import Schedule
from pmtl_lightning.training.level import LevelModule


def build(context: Context) -> Record:
    step, ranks, settings = context.step, context.ranks, cast(Level, context.step.settings)
    # A row that stops at an inner node above this level has nothing to teach it.
    context.require(context.targets)
    rows, targets = np.array(list(context.targets)), torch.tensor(list(context.targets.values()))
    chain = _chain(context, settings).to(ranks.device)
    encoder = chain.last.encoder
    say(f"{step.name}: {settings.encoder.name} at {encoder.size} px, {len(context.taxonomy.leaves):,} classes")
    pixels = context.pixels(encoder.size)
    ancestors = list(chain.levels())[:-1] if settings.ancestors == "cached" else []
    cached = [features_of(context, ancestor.encoder, rows.tolist()) for ancestor in ancestors]

    def fetch(picks: np.ndarray) -> dict[str, Tensor]:
        batch = {"pixels": torch.from_numpy(pixels[rows[picks]]), "targets": targets[picks]}
        if cached:
            batch["inherited"] = torch.stack([features.read(rows[picks]) for features in cached]).sum(0)
        return batch

    def score(rows: Sequence[int]) -> Scores:
        return Scores(score_pixels(chain, torch.from_numpy(pixels[list(rows)])), context.readable(rows))

    module = LevelModule(chain, Schedule.of(settings, context.seed, len(rows)))
    context.train(module, fetch, score)
    context.report(score)
    return ranks.on_first(lambda: context.store(save(chain, context.folder), encoder.hub_repository))


def _chain(context: Context, settings: Level) -> Chain:
    ancestors = []
    for parent in map(context.job.folder.stage, context.step.inputs):
        ancestors = load_levels(parent, Manifest.load(parent).scorer, context.taxonomy)
    torch.manual_seed(context.seed)
    return Chain([*ancestors, new_level(settings, context.taxonomy, context.step.depth)])
