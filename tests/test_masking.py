"""Masking and decoding, on random trees and scores."""

import random

import pytest
import torch
from catalogs import random_tree
from torch.nn import functional as F

from pmtl_lightning.config import Level
from pmtl_lightning.model.chain import new_levels
from pmtl_lightning.model.decoding import below
from pmtl_lightning.networks.masking import log_softmax_among_siblings, masked_cross_entropy
from pmtl_lightning.taxonomy import Taxonomy

PARENTS = torch.tensor([0, 0, 1, 1, 1, 2])
TINY = {"name": "conv4", "pretrained": False, "size": 16}


def best_paths(log_probs, tree):
    return [(tree.leaves[own.argmax()], float(own.max().exp())) for own in log_probs]


def new_level(settings, tree, depth):
    return new_levels(settings, tree.cut(depth))[0][0]


@pytest.mark.parametrize("masking", ["exclude", "multiply"])
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_a_masked_class_gets_no_gradient(masking, smoothing):
    logits = torch.randn(3, 6, generator=torch.Generator().manual_seed(0), requires_grad=True)
    loss = masked_cross_entropy(logits, torch.tensor([0, 3, 5]), PARENTS, masking, smoothing).mean()
    loss.backward()
    siblings = torch.tensor([[0], [1], [2]]) == PARENTS
    assert loss.isfinite()
    assert (logits.grad[~siblings] == 0).all()
    assert (logits.grad[:2][siblings[:2]] != 0).all()


def test_exclusion_is_cross_entropy_among_the_siblings_alone():
    logits = torch.tensor([[9.0, 9, -2, -3, -1, 9]], dtype=torch.bfloat16)
    expected = F.cross_entropy(logits[:, 2:5].float(), torch.tensor([1]), label_smoothing=0.2)
    assert masked_cross_entropy(logits, torch.tensor([3]), PARENTS, "exclude", 0.2).item() == pytest.approx(expected)


def test_the_papers_form_multiplies_by_the_mask():
    logits, target = torch.tensor([[9.0, 9, -2, -3, -1, 9]]), torch.tensor([3])
    expected = F.cross_entropy(logits * (PARENTS == 1), target)
    assert masked_cross_entropy(logits, target, PARENTS, "multiply", 0).item() == pytest.approx(expected)


def test_siblings_share_all_of_their_parents_probability_at_any_scale():
    logits = torch.tensor([[-2e4, -3e4, 5e4, 0, 1, -7]])
    expected = torch.cat([part.log_softmax(1) for part in logits.split([2, 3, 1], 1)], 1)
    torch.testing.assert_close(log_softmax_among_siblings(logits, PARENTS, 3), expected)


@pytest.mark.parametrize("seed", range(15))
def test_decoded_paths_are_in_the_tree_and_a_masked_class_never_wins(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    tree, scale = random_tree(chance), chance.choice([1, 30, 1000])
    settings = Level(encoder=TINY, flat_share=chance.choice([0, 0.5, 1]))
    scores = torch.zeros(20, 1)
    for depth in range(1, tree.depth + 1):
        level = new_level(settings, tree, depth)
        scores = level.extend(scores, scale * torch.randn(20, len(level.parents)) - scale)
        torch.testing.assert_close(scores.exp().sum(1), torch.ones(20))
        assert all(path in tree.spans for path, _ in best_paths(scores, tree.cut(depth)))
    assert all(path in tree.leaves for path, _ in best_paths(scores, tree))
    parents = chance.choices(tree.nodes, k=20)
    for parent, (path, confidence) in zip(parents, best_paths(below(scores, tree, parents), tree), strict=True):
        assert path[: len(parent)] == parent
        assert 0 < confidence <= 1


def test_a_pure_chain_multiplies_along_the_path_and_the_unmasked_view_can_mend_a_parent():
    tree = Taxonomy([("A", "x"), ("A", "y"), ("B", "x")])
    above, logits = torch.tensor([[0.8, 0.2]]).log(), torch.tensor([[3.0, 1, 400]]).log()
    pure = new_level(Level(encoder=TINY, flat_share=0), tree, 2).extend(above, logits)
    torch.testing.assert_close(pure.exp(), torch.tensor([[0.6, 0.2, 0.2]]))
    assert best_paths(new_level(Level(encoder=TINY), tree, 2).extend(above, logits), tree)[0][0] == ("B", "x")
