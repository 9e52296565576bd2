"""An n-gram stage: a linear model on the words and characters of the text."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from scipy.sparse import vstack
from torch import Tensor

from pmtl_lightning.catalog.images import in_threads
from pmtl_lightning.config import Ngram
from pmtl_lightning.model.ngram import NgramScorer
from pmtl_lightning.model.scorer import Scores
from pmtl_lightning.networks.ngrams import count_ngrams, margins, weigh
from pmtl_lightning.pipeline.context import Context
from pmtl_lightning.pipeline.run_folder import Record
from pmtl_lightning.training.folds import FITS, FULL, best_scale, unseen_scores
from pmtl_lightning.training.svm import fit_svms

FEWEST_BITS, MOST_BITS = 14, 22
TEXTS_AT_ONCE = 4096


def build(context: Context) -> Record:
    return context.solve(_solve)


def _solve(context: Context) -> Record:
    context.require(context.spans)
    rows, leaves = context.prepared.rows, context.taxonomy.leaves
    # Each leaf's own name is one more row of it, which is much of what is known of a rare one.
    texts = [(row.title, row.details) for row in rows] + [(leaf[-1], " ".join(leaf[:-1])) for leaf in leaves]
    taught = np.array([*context.spans, *range(len(rows), len(texts))])
    characters = sum(len(texts[row][0]) + len(texts[row][1]) for row in taught)
    bits = min(max(characters.bit_length() + 3, FEWEST_BITS), MOST_BITS)

    starts = range(0, len(texts), TEXTS_AT_ONCE)
    counts = vstack(
        list(in_threads(lambda start: count_ngrams(texts[start : start + TEXTS_AT_ONCE], bits), starts, chunk=1)), "csr"
    )
    frequency = np.bincount(counts[taught].indices, minlength=1 << bits)
    # An n-gram that training never met has no weights, so it should not shrink the others either.
    idf = np.where(frequency, np.sqrt(np.log((1 + len(taught)) / (1 + frequency)) + 1), 0).astype(np.float32)
    features = weigh(counts, idf)

    spans = np.array([*context.spans.values(), *((leaf, leaf + 1) for leaf in range(len(leaves)))])
    omitted_by = np.concatenate([context.fits, np.full(len(leaves), FITS)])[taught]
    settings = cast(Ngram, context.step.settings)
    weights = fit_svms(features[taught], spans, omitted_by, len(leaves), settings, context.step.name)

    def raw(fit: int, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(margins(features[rows], weights[fit]))

    scale = best_scale(raw, context.targets, context.fits)

    def score(rows: Sequence[int]) -> Scores:
        return Scores((scale * unseen_scores(raw, rows, context.fits)).log_softmax(1), context.readable(rows))

    context.report(score)
    return context.store(NgramScorer(idf, weights[FULL] * np.float32(scale)).save(context.folder))
