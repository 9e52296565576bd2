"""A linear model over n-grams."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import load_file, save_file
from scipy.sparse import csr_array
from torch import Tensor

from pmtl_lightning.config import Modality
from pmtl_lightning.files import reading_stored
from pmtl_lightning.model.batch import Batch
from pmtl_lightning.model.loader import Loader
from pmtl_lightning.model.scorer import Scores
from pmtl_lightning.networks.ngrams import count_ngrams, known_shares, weigh
from pmtl_lightning.networks.score_fusion import branches
from pmtl_lightning.networks.sparse_linear import SparseLinear

WEIGHTS_FILE = "ngram.safetensors"


def leaf_margins(features: csr_array, linear: SparseLinear, parents: Tensor) -> Tensor:
    """`linear` has a column for each leaf. It may then have one for each parent, which its leaves share."""
    found = torch.from_numpy(linear(features))
    own, shared = found[:, : len(parents)], found[:, len(parents) :]
    return own + shared[:, parents] if shared.shape[1] else own


@dataclass
class NgramScorer:
    """`linear` gives logits. Nearly all new rows of the catalog have at least the `usual_share` of known n-grams."""

    idf: np.ndarray
    linear: SparseLinear
    parents: Tensor
    usual_share: float
    reads: frozenset[Modality] = frozenset({"text"})

    def _counts(self, batch: Batch) -> tuple[csr_array, Tensor]:
        if (key := ("n-grams", len(self.idf))) not in batch.features:
            texts, present = batch.with_text()
            batch.features[key] = count_ngrams(texts, len(self.idf).bit_length() - 1), present
        return batch.features[key]

    def familiar(self, batch: Batch) -> Tensor:
        counts, present = self._counts(batch)
        if not self.usual_share:
            return present.float()
        shares = torch.from_numpy(known_shares(counts.data, counts.indices, counts.indptr, self.idf))
        return torch.zeros(len(present)).index_put((present,), (shares / self.usual_share).clamp(max=1).square())

    def __call__(self, batch: Batch) -> Scores:
        counts, present = self._counts(batch)
        return Scores.of(
            leaf_margins(weigh(counts.copy(), self.idf), self.linear, self.parents).log_softmax(1), present
        )


def save(folder: Path, idf: np.ndarray, weights: csr_array, usual_share: float) -> dict[str, Any]:
    stored = {"idf": idf, "weights": weights.data, "leaves": weights.indices, "ends": weights.indptr}
    save_file(stored, folder / WEIGHTS_FILE)
    return {"kind": "ngram", "columns": weights.shape[1], "usual_share": usual_share}


def load(folder: Path, description: dict[str, Any], loader: Loader) -> NgramScorer:
    with reading_stored(folder / WEIGHTS_FILE):
        stored = load_file(folder / WEIGHTS_FILE)
        shape = (len(stored["idf"]), description["columns"])
        weights = csr_array((stored["weights"], stored["leaves"], stored["ends"]), shape=shape)
        weights.check_format()  # the compiled product trusts these indexes
    parents = branches(loader.taxonomy)[0]
    return NgramScorer(stored["idf"], SparseLinear(weights), parents, description["usual_share"])
