"""Solving a `JointHead`. Its six fits are each a short run over features in memory, and start again if cut off."""

import copy
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pmtl_lightning.config import Head, Trained
from pmtl_lightning.networks.joint_head import JointHead
from pmtl_lightning.progress import Progress
from pmtl_lightning.training.folds import FITS
from pmtl_lightning.training.module import rate_factor

RECIPE = Trained(batch_size=256, lr=3e-3, weight_decay=0.1, label_smoothing=0.05)
MOST_STEPS = 4000
SHRINKAGE = 0.1
LEAVES_IN_A_STEP = 1024  # over the batch size


def fit_joint_heads(
    blank: JointHead, joined: Tensor, targets: Tensor, omitted_by: Tensor, settings: Head, mixed: bool, label: str
) -> list[JointHead]:
    """The tensors are on the head's device. `omitted_by` is the fit that leaves each row out."""
    _whiten(blank, joined)
    inputs = blank.inputs(joined)
    steps = max(settings.fewest_steps, min(MOST_STEPS, settings.epochs * len(inputs) // RECIPE.batch_size))
    heads = [copy.deepcopy(blank) for _ in range(FITS)]
    with Progress(label, FITS * steps, "steps") as progress:
        for fit, head in enumerate(heads):
            rows = (omitted_by != fit).nonzero()[:, 0]
            optimizer = torch.optim.AdamW(head.parameters(), weight_decay=RECIPE.weight_decay, fused=True)
            for step in range(steps if len(rows) else 0):
                optimizer.param_groups[0]["lr"] = RECIPE.lr * rate_factor(step, steps, RECIPE)
                picks = rows[torch.randint(len(rows), (RECIPE.batch_size,))]
                optimizer.zero_grad()
                sampled_loss(head, inputs[picks], targets[picks], mixed).backward()
                optimizer.step()
                progress.advance()
    return [head.eval().requires_grad_(False).cpu() for head in heads]


def sampled_loss(head: JointHead, inputs: Tensor, targets: Tensor, mixed: bool) -> Tensor:
    """Smoothed cross-entropy. In a large tree, a random draw of the leaves outside the batch stands for them all."""
    last = cast(nn.Linear, head.layers[-1])
    leaves, count = last.out_features, min(last.out_features, LEAVES_IN_A_STEP)
    in_batch = inputs.new_zeros(leaves).index_fill(0, targets, 1)
    drawn = (torch.rand_like(in_batch) + 2 * in_batch).topk(count).indices
    stands_for = torch.where(in_batch[drawn] > 0, 1, (leaves - in_batch.sum()) / (count - in_batch.sum()))
    places = targets.new_empty(leaves).index_copy(0, drawn, torch.arange(count, device=drawn.device))
    with torch.autocast(inputs.device.type, torch.bfloat16, enabled=mixed):
        logits = F.linear(head.layers[:-1](inputs), last.weight.index_select(0, drawn), last.bias[drawn]).float()
    own, mean = logits.gather(1, places[targets, None])[:, 0], logits @ stands_for / leaves
    return ((logits + stands_for.log()).logsumexp(1) - torch.lerp(own, mean, RECIPE.label_smoothing)).mean()


def _whiten(head: JointHead, joined: Tensor) -> None:
    """Halfway: full whitening would raise the noise to the size of the signal. No label is used."""
    units = head.unit_parts(joined)
    head.centre.copy_(units.sum(0) / max(1, len(units)))
    blocks = []
    for part in (units - head.centre).split(head.widths, 1):
        spread, axes = torch.linalg.eigh((part.T @ part).double())
        blocks.append(axes * (spread.clamp(min=0) + SHRINKAGE * spread.mean().clamp(min=1e-4)) ** -0.25)
    head.whitening.copy_(torch.block_diag(*blocks))
