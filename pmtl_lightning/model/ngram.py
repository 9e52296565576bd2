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
from pmtl_lightning.model.scorer import Batch, Loader, Scores
from pmtl_lightning.model.weights import reading_stored
from pmtl_lightning.networks.ngrams import count_ngrams, margins, weigh
from pmtl_lightning.networks.score_fusion import branches

WEIGHTS_FILE = "ngram.safetensors"


def leaf_margins(features: csr_array, weights: csr_array, parents: Tensor) -> Tensor:
    """`weights` has a column for each leaf. It may then have one for each parent, which its leaves share."""
    found = torch.from_numpy(margins(features, weights))
    own, shared = found[:, : len(parents)], found[:, len(parents) :]
    return own + shared[:, parents] if shared.shape[1] else own


@dataclass
class NgramScorer:
    """`weights` give logits."""

    idf: np.ndarray
    weights: csr_array
    parents: Tensor
    reads: frozenset[Modality] = frozenset({"text"})

    def __call__(self, batch: Batch) -> Scores:
        texts, present = batch.with_text()
        features = weigh(count_ngrams(texts, bits=len(self.idf).bit_length() - 1), self.idf)
        return Scores.of(leaf_margins(features, self.weights, self.parents).log_softmax(1), present)

    def save(self, folder: Path) -> dict[str, Any]:
        stored = {
            "idf": self.idf,
            "weights": self.weights.data,
            "leaves": self.weights.indices,
            "ends": self.weights.indptr,
        }
        save_file(stored, folder / WEIGHTS_FILE)
        return {"kind": "ngram", "columns": self.weights.shape[1]}


def load(folder: Path, description: dict[str, Any], loader: Loader) -> NgramScorer:
    with reading_stored(folder / WEIGHTS_FILE):
        stored = load_file(folder / WEIGHTS_FILE)
        shape = (len(stored["idf"]), description["columns"])
        weights = csr_array((stored["weights"], stored["leaves"], stored["ends"]), shape=shape)
        weights.check_format()  # the compiled product trusts these indexes
    return NgramScorer(stored["idf"], weights, branches(loader.taxonomy)[0])
