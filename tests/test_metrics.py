import random

import pytest
import torch
from catalogs import random_tree
from sklearn.metrics import accuracy_score, f1_score, recall_score
from sklearn.preprocessing import MultiLabelBinarizer

from pmtl_lightning.evaluation import metrics
from pmtl_lightning.model.scorer import Scores
from pmtl_lightning.taxonomy import Taxonomy, lineage, show


def measure(log_probs, scored, labels, tree):
    return metrics.summarise(metrics.judge(Scores(log_probs, scored), labels, tree), tree)


@pytest.mark.parametrize("seed", range(10))
def test_metrics_equal_scikit_learns(seed, monkeypatch):
    monkeypatch.setattr(metrics, "CLASS_BLOCK", 7)
    chance = random.Random(seed)
    torch.manual_seed(seed)
    tree = random_tree(chance, max_depth=4)
    labels = [*tree.leaves, *chance.choices([*tree.leaves, ("new",)], k=100)]
    logits = torch.randn(len(labels), len(tree.leaves))
    for row, label in enumerate(labels):
        logits[row, tree.leaf_index.get(label, 0)] += 2
    scored = torch.rand(len(labels)) > 0.1
    guesses = [tree.leaves[leaf] if ok else () for leaf, ok in zip(logits.argmax(1), scored, strict=True)]
    result = measure(logits.log_softmax(1), scored, labels, tree)

    true, guessed = [*map(show, labels)], [*map(show, guesses)]
    classes = sorted({*true, *guessed} - {""})
    assert result["macro_f1"] == pytest.approx(f1_score(true, guessed, labels=classes, average="macro"))
    assert result["leaf_accuracy"] == pytest.approx(accuracy_score(true, guessed))
    nodes = MultiLabelBinarizer().fit_transform([[*map(show, lineage(path))] for path in labels + guesses])
    assert result["hierarchical_f1"] == pytest.approx(
        f1_score(nodes[: len(labels)], nodes[len(labels) :], average="micro")
    )
    for depth in range(1, tree.depth + 1):
        deep = [row for row, label in enumerate(labels) if len(label) >= depth]
        true, guessed = ([show(paths[row][:depth]) for row in deep] for paths in (labels, guesses))
        assert result["accuracy"][depth - 1] == pytest.approx(accuracy_score(true, guessed))
        per_class = {row["category"]: row["accuracy"] for row in result["per_class"] if row["level"] == depth}
        assert per_class.keys() == set(true)
        assert [*per_class.values()] == pytest.approx(recall_score(true, guessed, labels=[*per_class], average=None))


def test_a_given_parent_an_inner_label_and_an_unseen_label():
    tree = Taxonomy([("Men", "Hats"), ("Men", "Shoes"), ("Women", "Shoes")])
    labels = [("Men", "Shoes"), ("Women",), ("Women", "Hats"), ("Women", "Shoes", "Flat")]
    result = measure(torch.tensor([[0.1, 0.3, 0.6]] * 4).log(), torch.ones(4, dtype=torch.bool), labels, tree)
    assert result["accuracy"] == pytest.approx([3 / 4, 1 / 3])
    assert result["accuracy_given_parent"] == pytest.approx([3 / 4, 2 / 3])
    assert result["leaf_accuracy"] == pytest.approx(1 / 3)
    assert result["hierarchical_f1"] == pytest.approx(4 / 7)
    assert (result["unseen_categories"], result["leaves_not_evaluated"]) == ({"Women > Hats": 1}, ["Men > Hats"])
