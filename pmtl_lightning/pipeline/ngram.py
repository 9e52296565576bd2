"""An n-gram stage: a linear model on the words and characters of the text."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from scipy.sparse import csr_array, hstack, vstack
from torch import Tensor

from pmtl_lightning.config import Ngram
from pmtl_lightning.model.ngram import leaf_margins, save
from pmtl_lightning.model.scorer import Scores
from pmtl_lightning.networks.ngrams import count_ngrams, known_shares, weigh
from pmtl_lightning.networks.score_fusion import branches
from pmtl_lightning.networks.sparse_linear import SparseLinear
from pmtl_lightning.pipeline.context import Context
from pmtl_lightning.pipeline.model_folder import store_model
from pmtl_lightning.pipeline.run_folder import Record
from pmtl_lightning.pipeline.scores import record_scores
from pmtl_lightning.threads import in_threads
from pmtl_lightning.training.folds import FITS, FULL, best_scale, unseen_scores
from pmtl_lightning.training.svm import NO_LABEL, WeightsByFit, fit_centroids, fit_svms

FEWEST_BITS, MOST_BITS = 14, 22
TEXTS_AT_ONCE = 4096
MANY_ROWS = 200_000  # beyond them, only one fit's weights are unpacked at a time
# How much the centroids count beside the parent's SVM: enough to put siblings in order.
SIBLING_WEIGHT = np.float32(0.3)
# Where titles follow a template, every n-gram is known. A new brand must not make a product strange there.
MOST_USUAL_SHARE = 0.4


def build(context: Context) -> Record:
    return context.solve(lambda alone: store_model(alone, _solve(alone)))


def _solve(context: Context) -> dict[str, Any]:
    context.require(context.spans)
    settings = cast(Ngram, context.step.settings)
    rows, leaves, parents = context.prepared.rows, context.taxonomy.leaves, branches(context.taxonomy)[0]
    # Each leaf's own name is one more row of it, which is much of what is known of a rare one.
    texts = [(row.title, row.details) for row in rows] + [(leaf[-1], " ".join(leaf[:-1])) for leaf in leaves]
    taught = np.array([*context.spans, *range(len(rows), len(texts))])
    characters = sum(len(texts[row][0]) + len(texts[row][1]) for row in taught)
    bits = min(max(characters.bit_length() + 3, FEWEST_BITS), MOST_BITS)

    starts = range(0, len(texts), TEXTS_AT_ONCE)
    counts = vstack(
        list(
            in_threads(
                lambda start: count_ngrams(texts[start : start + TEXTS_AT_ONCE], bits),
                starts,
                chunk=1,
            )
        ),
        "csr",
    )

    frequency = np.zeros(1 << bits, int)
    np.add.at(frequency, counts.indices, 1)  # `bincount` would copy gigabytes
    np.subtract.at(frequency, counts[np.setdiff1d(np.arange(len(texts)), taught)].indices, 1)
    # An n-gram that training never met shrinks the others as a held-out row's own do, or the model would be surer than
    # its unseen scores. It has no weights, so the sign is free to mark it.
    idf = np.sqrt(np.log((1 + len(taught)) / (1 + frequency.clip(min=1))) + 1).astype(np.float32)
    idf[frequency == 0] *= -1
    if settings.view == "words":
        idf[len(idf) // 2 :] = 0
    omitted_by = np.concatenate([context.fits, np.full(len(leaves), FITS)])
    usual_share = 0.0 if settings.view == "words" else _usual_share(counts[taught[omitted_by[taught] == 0]], frequency)
    features = weigh(counts, idf)
    features.eliminate_zeros()

    spans = np.full((len(texts), 2), NO_LABEL)
    spans[taught] = [*context.spans.values(), *((leaf, leaf + 1) for leaf in range(len(leaves)))]
    weights = _fit(features, spans, omitted_by, parents.numpy(), settings, context.step.name)

    unpacked: dict[int, SparseLinear] = {}

    def linear(fit: int) -> SparseLinear:
        if fit not in unpacked:
            if len(rows) > MANY_ROWS:
                unpacked.clear()
            unpacked[fit] = SparseLinear(weights(fit))
        return unpacked[fit]

    def raw(fit: int, rows: np.ndarray) -> Tensor:
        return leaf_margins(features[rows], linear(fit), parents)

    scale = best_scale(raw, context.targets, context.fits, context.targets)

    def score(rows: Sequence[int]) -> Scores:
        return Scores((scale * unseen_scores(raw, rows, context.fits)).log_softmax(1), context.readable(rows))

    record_scores(context, score)
    unpacked.clear()
    final = weights(FULL)
    final.data *= np.float32(scale)
    return save(context.folder, idf, final, usual_share)


def _usual_share(held_out: csr_array, frequency: np.ndarray) -> float:
    elsewhere = frequency - np.bincount(held_out.indices, minlength=len(frequency))
    shares = known_shares(held_out.data, held_out.indices, held_out.indptr, elsewhere)
    return round(min(float(np.quantile(shares, 0.01)), MOST_USUAL_SHARE), 4) if len(shares) else 0.0


def _fit(
    features: csr_array, spans: np.ndarray, fits: np.ndarray, parents: np.ndarray, settings: Ngram, label: str
) -> WeightsByFit:
    """The last rows are the leaves' names."""
    leaves = len(parents)
    if settings.view in ("all", "words"):
        return fit_svms(features, spans, fits, leaves, settings, label)
    if settings.view == "names":
        return lambda fit: features[-leaves:].T.tocsr()
    centroids = fit_centroids(features, spans, fits, leaves)
    if settings.view == "centroids":
        return centroids
    # In an uneven tree, a parent's leaves can lie on both sides of a deeper parent's. Inner rows are left out.
    exact = spans[:, 1] - spans[:, 0] == 1
    of_parent = np.where(exact[:, None], parents[spans[:, :1]] + [0, 1], NO_LABEL)
    svms = fit_svms(features, of_parent, fits, int(parents.max()) + 1, settings, label)
    return lambda fit: hstack([centroids(fit) * SIBLING_WEIGHT, svms(fit)], "csr")
