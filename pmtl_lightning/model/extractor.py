"""A text or image encoder with a flat head, as a model and as a source of features."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pmtl_lightning.catalog.text import as_sentence
from pmtl_lightning.config import Extractor, Image, Modality, Text
from pmtl_lightning.model.batch import Batch
from pmtl_lightning.model.loader import Loader
from pmtl_lightning.model.scorer import Scores
from pmtl_lightning.model.weights import (
    FAMILIARITY_FILE,
    load_weights,
    load_with_encoder,
    save_weights,
    save_with_encoder,
)
from pmtl_lightning.networks.encoder import has_bf16
from pmtl_lightning.networks.extractor import ExtractorNetwork, PrototypeHead
from pmtl_lightning.networks.familiarity import Familiarity
from pmtl_lightning.networks.image_encoders import PooledEncoder

NAME = "extractor"


class ExtractorScorer:
    def __init__(self, network: ExtractorNetwork, familiarity: Familiarity | None = None) -> None:
        self.network, self.autocast = network, False
        self.familiarity = familiarity or Familiarity(network.encoder.width)
        self.reads: frozenset[Modality] = frozenset(filter(None, [network.settings.reads]))

    def use_bf16(self) -> None:
        """From now on, where that is several times as quick."""
        encoder = self.network.encoder
        if encoder.is_transformer and has_bf16(encoder.device) and not self.autocast:
            encoder.network.bfloat16()
            self.autocast, encoder.steady = True, encoder.device.type == "cpu"

    def features(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each row's features, which are zero where it has nothing to read, and which rows have some."""
        if self not in batch.features:
            with torch.autocast(self.network.encoder.device.type, torch.bfloat16, enabled=self.autocast):
                batch.features[self] = self._embed(batch)
        return batch.features[self]

    def _embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        encoder = self.network.encoder
        if isinstance(encoder, PooledEncoder):
            pixels, present = batch.pixels(encoder.size)
            found = encoder.embed(pixels)
        else:
            texts, present = batch.with_text()
            found = encoder.embed([as_sentence(*pair) for pair in texts])
        return torch.zeros(len(present), encoder.width).index_put((present,), found), present

    def familiar(self, batch: Batch) -> Tensor:
        features, present = self.features(batch)
        return self.familiarity(features) * present

    def scores(self, features: Tensor, present: Tensor) -> Scores:
        return Scores(self.network.log_probs(features), present)

    def __call__(self, batch: Batch) -> Scores:
        return self.scores(*self.features(batch))

    def save(self, folder: Path, encoder_in: Path | None = None) -> dict[str, Any]:
        settings = save_with_encoder(self.network, folder, NAME, encoder_in)
        save_weights(self.familiarity, folder / FAMILIARITY_FILE)
        return {
            "kind": "extractor",
            "reads": self.network.settings.reads,
            "settings": settings,
            "solved": isinstance(self.network.head, PrototypeHead),
        }


def load(folder: Path, description: dict[str, Any], loader: Loader) -> ExtractorScorer:
    settings: Extractor = (Text if description["reads"] == "text" else Image)(**description["settings"])
    build = partial(ExtractorNetwork, leaves=len(loader.taxonomy.leaves), solved=description["solved"])
    network = load_with_encoder(build, settings, folder, NAME)
    familiarity = load_weights(Familiarity(network.encoder.width), folder / FAMILIARITY_FILE)
    return ExtractorScorer(network.to(loader.device).eval(), familiarity)
