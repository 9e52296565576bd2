"""A level stage: train one more level on its frozen ancestors, and store the chain so far as a model."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from pmtl_lightning.catalog import splits
from pmtl_lightning.config import Level
from pmtl_lightning.errors import InputError
from pmtl_lightning.evaluation.seen import save_seen
from pmtl_lightning.files import digest_files
from pmtl_lightning.model.chain import load_levels, new_level, save_levels, score_pixels
from pmtl_lightning.model.model import Manifest
from pmtl_lightning.model.scorer import Scores
from pmtl_lightning.networks.chain import Chain
from pmtl_lightning.networks.image_encoders import as_images
from pmtl_lightning.pipeline.context import Context
from pmtl_lightning.pipeline.pretrained import cached_weights
from pmtl_lightning.pipeline.run_folder import CHECKPOINT_FILE, Record
from pmtl_lightning.progress import say
from pmtl_lightning.taxonomy import Taxonomy
from pmtl_lightning.training.batches import Schedule
from pmtl_lightning.training.level import LevelModule
from pmtl_lightning.training.trainer import fit, precision

# The curve is for watching, so on a large catalog it makes do with a sample: this share of an epoch, or this many rows.
CURVE_SHARE = 0.02
CURVE_ROWS = 256


@dataclass(frozen=True)
class _Examples:
    """`rows` index the pixels. `targets` and `inherited` are in the order of `rows`."""

    pixels: np.ndarray
    rows: np.ndarray
    targets: Tensor
    inherited: Tensor | None

    def __call__(self, picks: np.ndarray) -> dict[str, Tensor]:
        batch = {"pixels": torch.from_numpy(self.pixels[self.rows[picks]]), "targets": self.targets[picks]}
        return batch if self.inherited is None else {**batch, "inherited": self.inherited[picks]}


def build(context: Context) -> Record:
    step, ranks, prepared = context.step, context.ranks, context.prepared
    settings, machine = cast(Level, step.settings), context.job.config.machine
    taxonomy = prepared.taxonomy.cut(step.depth)
    with_photo = [row for row in prepared.on([splits.TRAIN]) if prepared.rows[row].photo]
    # A row that stops at an inner node above this level has nothing to teach it.
    targets = {row: taxonomy.leaf_index.get(prepared.rows[row].label[: step.depth]) for row in with_photo}
    taught = [row for row, target in targets.items() if target is not None]
    if not taught:
        raise InputError(f"{step.name} has nothing to learn from: no training row with a photo is labelled that deep.")

    chain = _chain(context, settings, taxonomy).to(ranks.device)
    encoder = chain.last.encoder
    say(
        f"{step.name}: {encoder.name} at {encoder.size} px, {len(taxonomy.leaves):,} classes, {len(taught):,} rows, "
        f"on {ranks.size} x {ranks.device.type} in {precision(machine, ranks.device)}"
    )
    pixels = context.pixels(encoder.size)

    def score(rows: Sequence[int]) -> Scores:
        present = torch.tensor([bool(prepared.rows[row].photo) for row in rows])
        return Scores(score_pixels(chain, torch.from_numpy(pixels[list(rows)])), present)

    watched = prepared.on(splits.HELD_OUT)
    random.Random(context.seed).shuffle(watched)
    watched = sorted(watched[: max(CURVE_ROWS, round(CURVE_SHARE * len(taught)))])
    cached = settings.ancestors == "cached" and step.depth > 1
    fit(
        step.name,
        LevelModule(chain, Schedule(context.seed, len(taught), settings.batch_size, settings.epochs)),
        _Examples(
            pixels,
            np.array(taught),
            torch.tensor([targets[row] for row in taught]),
            _inherited(context, chain, pixels, taught) if cached else None,
        ),
        lambda: context.assess(watched, score, taxonomy)[0]["leaf_accuracy"],
        context.folder / CHECKPOINT_FILE,
        machine,
        ranks,
    )
    chain.to(ranks.device).eval()  # Lightning leaves a module on the CPU
    context.report(score, taxonomy)

    def store() -> Record:
        Manifest(taxonomy, context.job.config.data.columns, save_levels(chain, context.folder)).save(context.folder)
        save_seen(context.folder, (prepared.rows[row] for row in with_photo))
        return {
            "output": digest_files(*sorted(context.folder.glob("level*.safetensors"))),
            "pretrained": cached_weights(filter(None, [encoder.hub_repository])),
        }

    return ranks.on_first(store)


def _chain(context: Context, settings: Level, taxonomy: Taxonomy) -> Chain:
    ancestors = []
    if context.step.depth > 1:
        parent = context.job.folder.stage(context.step.parents[-1])
        ancestors = load_levels(parent, Manifest.load(parent).scorer, taxonomy)
    torch.manual_seed(context.seed)
    return Chain([*ancestors, new_level(settings, taxonomy, context.step.depth)])


def _inherited(context: Context, chain: Chain, pixels: np.ndarray, rows: Sequence[int]) -> Tensor:
    """The ancestors' summed features of each whole photo, computed once instead of at every step."""
    device = context.ranks.device
    parts = [
        chain.inherited(as_images(torch.from_numpy(pixels[list(batch)]).to(device))).cpu().numpy()
        for batch in context.own_batches(rows, "features of its ancestors")
    ]
    return torch.from_numpy(np.concatenate(context.ranks.gather(parts)))
