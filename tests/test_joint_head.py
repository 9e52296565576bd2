"""The small head's loss, which looks at only some of a large tree's leaves."""

import pytest
import torch
from torch.nn import functional as F

from pmtl_lightning.config import Head
from pmtl_lightning.networks.joint_head import JointHead
from pmtl_lightning.training.joint_head import LEAVES_IN_A_STEP, RECIPE, fit_joint_heads, sampled_loss


@pytest.mark.parametrize(("leaves", "tolerance"), [(2, 1e-5), (LEAVES_IN_A_STEP, 1e-5), (5 * LEAVES_IN_A_STEP, 0.02)])
def test_the_loss_is_the_smoothed_cross_entropy_over_all_leaves(leaves, tolerance):
    torch.manual_seed(0)
    head = JointHead([8], 16, leaves).eval()
    inputs, targets = 4 * torch.randn(RECIPE.batch_size, 8), torch.randint(leaves, (RECIPE.batch_size,))
    with torch.no_grad():
        head.layers[-1].bias[targets] += 2  # so that a draw which favoured the batch's leaves would show
        whole = F.cross_entropy(head.layers(inputs), targets, label_smoothing=RECIPE.label_smoothing)
        drawn = torch.stack([sampled_loss(head, inputs, targets, mixed=False) for _ in range(10)]).mean()
    assert abs(drawn - whole) < tolerance


def test_the_head_learns_more_leaves_than_a_step_looks_at():
    torch.manual_seed(0)
    leaves = 2 * LEAVES_IN_A_STEP
    centres, targets = torch.randn(leaves, 32), torch.arange(leaves)
    settings = Head(inputs=["fe-text"], fewest_steps=250)
    # Every row is left out by the first fit, which therefore has nothing to learn from.
    heads = fit_joint_heads(JointHead([32], 64, leaves), centres, targets, 0 * targets, settings, False, "head")
    right = [(head(centres + 0.1 * torch.randn_like(centres)).argmax(1) == targets).float().mean() for head in heads]
    assert right[0] < 0.01
    assert min(right[1:]) > 0.9
