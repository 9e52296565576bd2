"""A head stage: a small network on the cached features of its frozen inputs."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from pmtl_lightning.config import Head
from pmtl_lightning.model.head import WEIGHTS_FILE
from pmtl_lightning.model.scorer import Scores
from pmtl_lightning.model.weights import save_weights
from pmtl_lightning.networks.joint_head import JointHead
from pmtl_lightning.pipeline.context import Context
from pmtl_lightning.pipeline.features import features_of
from pmtl_lightning.pipeline.members import described_inputs, encoders_of, store_with_members
from pmtl_lightning.pipeline.run_folder import Record
from pmtl_lightning.pipeline.scores import record_scores
from pmtl_lightning.pipeline.shards import Features
from pmtl_lightning.training.folds import FULL, unseen_scores
from pmtl_lightning.training.joint_head import fit_joint_heads
from pmtl_lightning.training.ranks import precision

MOST_ROWS = 200_000  # their features are held in memory


def build(context: Context) -> Record:
    members = described_inputs(context)
    features = [features_of(context, encoder, context.unspent) for encoder in encoders_of(context, members)]
    return context.solve(lambda alone: _solve(alone, members, features))


def _solve(context: Context, members: dict[str, Any], features: list[Features]) -> Record:
    settings, device = cast(Head, context.step.settings), context.ranks.device

    def joined(rows: np.ndarray) -> Tensor:
        return torch.cat([own.read(rows) for own in features], 1)

    def whole(rows: Sequence[int] | np.ndarray) -> Tensor:
        return torch.stack([own.present(rows) for own in features]).all(0)

    rows = np.array(list(context.targets), int)
    rows = np.random.default_rng(context.seed).permutation(rows[whole(rows).numpy()])[:MOST_ROWS]
    torch.manual_seed(context.seed)
    heads = fit_joint_heads(
        JointHead([own.width for own in features], settings.units, len(context.taxonomy.leaves)).to(device),
        joined(rows).to(device),
        torch.tensor([context.targets[row] for row in rows], device=device),
        torch.tensor(context.fits[rows], device=device),
        settings,
        precision(context.job.config.machine, device) == "bf16-mixed",
        context.step.name,
    )

    def score(some: Sequence[int]) -> Scores:
        logits = unseen_scores(lambda fit, own: heads[fit](joined(own)), some, context.fits)
        return Scores(logits.log_softmax(1), whole(some))

    record_scores(context, score)
    save_weights(heads[FULL], context.folder / WEIGHTS_FILE)
    return store_with_members(context, {"kind": "head", "units": settings.units, "members": members})
