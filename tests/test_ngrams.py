import random

import numpy as np
import pytest
import torch
from catalogs import write_csv
from scipy import sparse
from scipy.optimize import minimize

from pmtl_lightning import evaluate, load, run
from pmtl_lightning.config import Ngram
from pmtl_lightning.networks import ngrams
from pmtl_lightning.networks.largest import best_columns
from pmtl_lightning.networks.ngrams import count_ngrams, weigh
from pmtl_lightning.networks.sparse_linear import SparseLinear
from pmtl_lightning.training import svm


def grams(title, details=""):
    counts = count_ngrams([(title, details)], bits=20)
    return dict(zip(counts.indices.tolist(), counts.data.tolist(), strict=True))


def test_counts_are_of_words_pairs_and_characters_within_words():
    assert sorted(grams("abc de").values()) == [1] * (4 + 6 + 3)  # 2 words and 2 pairs; " abc " has 6; " de " has 3
    assert grams("Crème, BRÛLÉE!") == grams("creme brulee")
    assert grams("tea", "tea") == dict.fromkeys(grams("tea"), 1.5)
    assert grams("") == grams("?!") == {}


def test_a_text_that_grows_as_it_is_folded_is_cut_all_the_same():
    assert grams("\ufb03" * 400) == grams("ffi" * 400)


def test_scripts_without_spaces_share_features():
    assert grams("红色运动鞋").keys() & grams("鞋").keys()


@pytest.mark.parametrize("seed", range(5))
def test_any_text_gets_the_same_features_in_any_batch_and_the_product_equals_scipys(seed):
    chance = random.Random(seed)
    alphabet = "ab c,é鞋ﷺ한😀\U0010ffff"
    texts = [
        tuple("".join(chance.choices(alphabet, k=chance.choice([0, 5, 900]))) for _ in range(2)) for _ in range(12)
    ]
    idf = np.random.default_rng(seed).random(1 << 12, np.float32)
    features = weigh(count_ngrams(texts, 12), idf)
    alone = sparse.vstack([weigh(count_ngrams([pair], 12), idf) for pair in texts])
    assert (features.toarray() == alone.toarray()).all()
    shape = (1 << 11, 200)  # half of the features have weights for most leaves, and take the dense path
    parts = [sparse.random_array(shape, density=own, dtype=np.float32, random_state=seed) for own in (0.02, 0.6)]
    weights = sparse.vstack(parts, "csr")
    assert SparseLinear(weights)(features) == pytest.approx((features @ weights).toarray(), abs=1e-4)


def test_each_of_the_six_fits_minimises_the_squared_hinge_loss_on_its_own_rows(monkeypatch):
    chance = np.random.default_rng(0)
    dense = (chance.random((40, 12)) * (chance.random((40, 12)) < 0.5)).astype(np.float32)
    labels, fits = np.arange(40) % 2, np.arange(40) % 5
    weights = svm.fit_svms(sparse.csr_array(dense), np.c_[labels, labels + 1], fits, 2, Ngram(passes=500), "")
    for fit in range(6):
        rows, own = dense[fits != fit], labels[fits != fit] == 0

        def objective(w, rows=rows, own=own):
            short = np.where(own, 1 - rows @ w, rows @ w - svm.NEGATIVE_TARGET).clip(min=0)
            return w @ w / 2 + Ngram().cost * (np.where(own, 1 + svm.RARE_BOOST / 20**0.5, 1) * short**2).sum()

        assert weights(fit).toarray()[:, 0] == pytest.approx(minimize(objective, np.zeros(12)).x, abs=0.011)


def test_fast_learns_ten_thousand_leaves_and_never_opens_a_photo():
    chance = random.Random(0)
    words = ["".join(chance.choices("abcdefghijklmnopqrstuvwxyz", k=8)) for _ in range(10_000)]

    def listings(copies, leaves):
        return [
            {
                "title": f"{words[leaf]} {chance.randrange(1000)}",
                "image": "gone.png",
                "category": f"d{leaf % 50} > {leaf}",
            }
            for leaf in leaves
            for _ in range(copies)
        ]

    result = run(data=write_csv("t.csv", listings(2, range(10_000))), recipe="fast")
    assert evaluate(result, listings(1, range(0, 10_000, 20)))["leaf_accuracy"] > 0.95


def test_a_description_and_a_configured_column_are_text_too():
    rows = [
        {
            "title": f"item {n}",
            "description": "wool" if n % 2 else "silk",
            "brand": "acme" if n % 4 < 2 else "borel",
            "category": str(n % 4),
        }
        for n in range(80)
    ]
    model = load(run(data=write_csv("t.csv", rows), recipe="fast", settings={"data.columns.text": "brand"}))
    assert list(model.predict([{**row, "title": "new"} for row in rows[:4]]).category) == [*"0123"]


@pytest.mark.parametrize("seed", range(5))
def test_the_table_folds_a_text_as_unicode_does(seed):
    chance = random.Random(seed)
    for top in (0x80, 0x250, 0x400):
        text = "".join(chr(chance.randrange(top)) for _ in range(8)) + " Éé"
        assert grams(text) == grams(text + "\u2026") == grams(text + " \u2603") == grams(ngrams._fold(text))


@pytest.mark.parametrize("width", [1, 32, 33, 500])
def test_the_best_columns_are_those_of_a_stable_sort(width):
    torch.manual_seed(width)
    scores = (
        torch.randint(-20, 20, (50, width)).float().masked_fill(torch.rand(50, width) < torch.rand(50, 1), -torch.inf)
    )
    expected = scores.argsort(dim=1, descending=True, stable=True)[:, :32]
    assert torch.equal(best_columns(scores, min(32, width)), expected)
