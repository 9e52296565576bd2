"""A linear model over n-grams."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import load_file, save_file
from scipy.sparse import csr_array
from torch import Tensor

from pmtl_lightning.config import Modality
from pmtl_lightning.files import reading_stored
from pmtl_lightning.model.scorer import Batch, Loader, Scores
from pmtl_lightning.networks.ngrams import count_ngrams, weigh
from pmtl_lightning.networks.score_fusion import branches
from pmtl_lightning.networks.sparse_linear import SparseLinear

WEIGHTS_FILE = "ngram.safetensors"


def leaf_margins(features: csr_array, linear: SparseLinear, parents: Tensor) -> Tensor:
    """`linear` has a column for each leaf. It may then have one for each parent, which its leaves share."""
    found = torch.from_numpy(linear(features))
    own, shared = found[:, : len(parents)], found[:, len(parents) :]
    return own + shared[:, parents] if shared.shape[1] else own


def known_shares(counts: csr_array, known: np.ndarray) -> np.ndarray:
    """How much of each row's n-grams falls into buckets for which `known` is positive."""
    met = csr_array((counts.data * (known[counts.indices] > 0), counts.indices, counts.indptr), counts.shape)
    return np.asarray(met.sum(1) / counts.sum(1).clip(min=1e-9))


@dataclass
class NgramScorer:
    """`weights` give logits. Nearly all new rows of the catalog have at least the `usual_share` of known n-grams."""

    idf: np.ndarray
    weights: csr_array
    parents: Tensor
    usual_share: float
    reads: frozenset[Modality] = frozenset({"text"})

    @cached_property
    def linear(self) -> SparseLinear:
        return SparseLinear(self.weights)

    def _counts(self, batch: Batch) -> tuple[csr_array, Tensor]:
        if (key := ("n-grams", len(self.idf))) not in batch.features:
            texts, present = batch.with_text()
            batch.features[key] = count_ngrams(texts, bits=len(self.idf).bit_length() - 1), present
        return batch.features[key]

    def familiar(self, batch: Batch) -> Tensor:
        counts, present = self._counts(batch)
        if not self.usual_share:
            return present.float()
        shares = torch.from_numpy(known_shares(counts, self.idf)).float()
        return torch.zeros(len(present)).index_put((present,), (shares / self.usual_share).clamp(max=1).square())

    def __call__(self, batch: Batch) -> Scores:
        counts, present = self._counts(batch)
        return Scores.of(
            leaf_margins(weigh(counts.copy(), self.idf), self.linear, self.parents).log_softmax(1), present
        )

    def save(self, folder: Path) -> dict[str, Any]:
        stored = {
            "idf": self.idf,
            "weights": self.weights.data,
            "leaves": self.weights.indices,
            "ends": self.weights.indptr,
        }
        save_file(stored, folder / WEIGHTS_FILE)
        return {"kind": "ngram", "columns": self.weights.shape[1], "usual_share": self.usual_share}


def load(folder: Path, description: dict[str, Any], loader: Loader) -> NgramScorer:
    with reading_stored(folder / WEIGHTS_FILE):
        stored = load_file(folder / WEIGHTS_FILE)
        shape = (len(stored["idf"]), description["columns"])
        weights = csr_array((stored["weights"], stored["leaves"], stored["ends"]), shape=shape)
        weights.check_format()  # the compiled product trusts these indexes
    return NgramScorer(stored["idf"], weights, branches(loader.taxonomy)[0], description["usual_share"])
