"""A level stage: train one more level on its frozen ancestors, and store the chain so far as a model."""

import time
from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean
from typing import cast

import numpy as np
import torch
from torch import Tensor

from pmtl_lightning.catalog import splits
from pmtl_lightning.config import Level
from pmtl_lightning.model.batch import BATCH_ROWS
from pmtl_lightning.model.chain import load_levels, new_levels, save, score_pixels, trained_on
from pmtl_lightning.model.manifest import Manifest
from pmtl_lightning.model.scorer import Scores
from pmtl_lightning.networks.chain import Chain
from pmtl_lightning.pipeline.context import Context
from pmtl_lightning.pipeline.features import features_of
from pmtl_lightning.pipeline.model_folder import store_model
from pmtl_lightning.pipeline.run_folder import Record
from pmtl_lightning.pipeline.scores import record_scores
from pmtl_lightning.pipeline.shards import summed
from pmtl_lightning.pipeline.training import train
from pmtl_lightning.progress import say
from pmtl_lightning.training.batches import Schedule
from pmtl_lightning.training.episodes import Episodes
from pmtl_lightning.training.familiarity import fit_familiarity
from pmtl_lightning.training.level import LevelModule
from pmtl_lightning.training.warm import matched_level


def build(context: Context) -> Record:
    step, ranks, settings = context.step, context.ranks, cast(Level, context.step.settings)
    context.require(context.targets)
    chain = _chain(context, settings).to(ranks.device)
    rows, paths = _taught(context, chain)
    say(f"{step.name}: {settings.encoder.name} at {chain.encoder.size} px, {len(context.taxonomy.leaves):,} classes")
    pixels = context.pixels(chain.encoder.size)
    # Below one backbone for each parent, what a row inherits depends on the network that asks.
    cacheable = settings.ancestors == "cached" and all(len(level) == 1 for level in chain.levels[:-1])
    started = time.monotonic()
    cached = [features_of(context, encoder, rows.tolist()) for encoder in chain.ancestors() if cacheable]
    timing = {"seconds_to_cache_ancestors": round(time.monotonic() - started, 1)}

    def fetch(picks: np.ndarray) -> dict[str, Tensor]:
        batch = {"pixels": torch.from_numpy(pixels[rows[picks]]), "paths": paths[picks]}
        if cached:
            batch["inherited"] = summed(cached, rows[picks])
        return batch

    schedule = Schedule.of(settings, context.seed, len(rows))
    if settings.shots:
        schedule = Episodes.over(settings, context.seed, paths[:, -1].numpy(), chain.levels[-1][0].parents.tolist())
    module = LevelModule(chain, context.schedule(schedule))
    impossible: dict[int, bool] = {}
    sampled: dict[int, tuple[np.ndarray, int]] = {}
    sample = set(context.familiar_sample)

    @lru_cache(maxsize=1)
    def place_prototypes(steps_done: int) -> None:
        batches = map(fetch, np.split(np.arange(len(rows)), range(BATCH_ROWS, len(rows), BATCH_ROWS)))
        module.place_prototypes((batch["pixels"], batch["paths"]) for batch in batches)

    def score(rows: Sequence[int]) -> Scores:
        if settings.shots:
            place_prototypes(module.steps_done)
        output, readable = score_pixels(chain, torch.from_numpy(pixels[list(rows)])), context.readable(rows)
        impossible.update(
            (row, raw) for row, raw, ok in zip(rows, output.impossible.tolist(), readable, strict=True) if ok
        )
        best = zip(rows, output.features.numpy(), output.log_probs.argmax(1).tolist(), strict=True)
        sampled.update((row, (features.copy(), leaf)) for row, features, leaf in best if row in sample)
        return Scores(output.log_probs, readable)

    train(context, module, fetch, score)
    score([])  # for the prototypes, even where this rank has no row to score
    impossible.clear()
    sampled.clear()
    record_scores(context, score)
    raw = _shares_by_side(context, ranks.gather(list(impossible.items())))
    found = [own for _, own in sorted(ranks.gather(list(sampled.items())), key=lambda pair: pair[0])]

    def store() -> Record:
        features = torch.from_numpy(np.array([own for own, _ in found], np.float32)).view(-1, chain.encoder.width)
        familiarity = fit_familiarity(features, torch.tensor([leaf for _, leaf in found]))
        return store_model(context, save(chain, familiarity, context.folder), chain.encoder.hub_repository)

    return {**ranks.on_first(store), "impossible_raw_paths": raw, **timing}


def _chain(context: Context, settings: Level) -> Chain:
    ancestors = []
    for parent in map(context.job.folder.stage, context.step.inputs):
        ancestors = load_levels(parent, Manifest.load(parent).scorer, context.taxonomy)
    torch.manual_seed(context.seed)
    if not context.start:
        return Chain([*ancestors, *new_levels(settings, context.taxonomy)])
    manifest = Manifest.load(context.start.folder)
    old = trained_on(manifest.scorer, manifest.trained)
    levels = list(enumerate(load_levels(context.start.folder, manifest.scorer, old), 1))[len(ancestors) :]
    return Chain(
        [
            *ancestors,
            *(matched_level(level, old, context.taxonomy, depth, manifest.renamed()) for depth, level in levels),
        ]
    )


def _taught(context: Context, chain: Chain) -> tuple[np.ndarray, Tensor]:
    """The rows whose label reaches a level that learns, and their classes at each level."""
    depths, spans = range(1, context.taxonomy.depth + 1), torch.tensor(list(context.spans.values()))
    classes = torch.tensor([context.taxonomy.ancestors_at(depth) for depth in depths]).T
    first, last = classes[spans[:, 0]], classes[spans[:, 1] - 1]
    paths = first.where(first == last, -1)
    useful = paths[:, chain.first_learner] >= 0
    return np.array(list(context.spans))[useful.numpy()], paths[useful]


def _shares_by_side(context: Context, marks: list[tuple[int, bool]]) -> dict[str, float]:
    sides = {"held-out": splits.HELD_OUT, "test": (splits.TEST,)}
    found = {
        name: [mark for row, mark in marks if context.prepared.rows[row].side in own] for name, own in sides.items()
    }
    return {name: fmean(own) for name, own in found.items() if own}
