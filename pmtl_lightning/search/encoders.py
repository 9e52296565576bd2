"""The networks of an index. They are stored in it, so that a query always meets the encoder that its gallery met."""

from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from pmtl_lightning.config import Extractor, Image, ImageEncoder, Modality, Text, TextEncoder
from pmtl_lightning.errors import InputError
from pmtl_lightning.files import copy_files, filling, link_or_copy, read_json, write_json
from pmtl_lightning.model import extractor
from pmtl_lightning.model.batch import Batch
from pmtl_lightning.model.chain import ChainScorer
from pmtl_lightning.model.extractor import ExtractorScorer
from pmtl_lightning.model.folder import model_files
from pmtl_lightning.model.loader import Loader
from pmtl_lightning.model.model import Model
from pmtl_lightning.networks.encoder import has_bf16, loading, quiet_transformers
from pmtl_lightning.networks.extractor import ExtractorNetwork
from pmtl_lightning.networks.text_encoders import CHARACTERS_PER_TOKEN
from pmtl_lightning.progress import say
from pmtl_lightning.taxonomy import Taxonomy

Source = ExtractorScorer | ChainScorer

DESCRIPTION_FILE, MODEL, TOWER = "encoders.json", "model", "text-tower"
DUAL_ENCODER = "google/siglip2-base-patch16-224"
TEXTS_AT_ONCE = 32


def _of_model(model: Model | None, modality: Modality) -> Source | None:
    """The first member that has features of this modality."""
    sources = [own for own in (model.readers if model else ()) if isinstance(own, Source) and own.reads == {modality}]
    return next(iter(sorted(sources, key=lambda own: isinstance(own, ChainScorer))), None)


class Encoders:
    """`own` describes the pretrained extractors that stand in for those that the model lacks, by modality."""

    def __init__(self, folder: Path, device: str | torch.device | None = None) -> None:
        self.folder, self.own = folder, read_json(folder / DESCRIPTION_FILE)
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.has_model, self.is_dual = (folder / MODEL).exists(), (folder / TOWER).exists()
        self._sources: dict[Modality, Source] = {}

    @classmethod
    def create(cls, folder: Path, modality: Modality, model_folder: Path | None, encoder: str | None) -> None:
        """For a gallery of this modality. `encoder` names a pretrained one, which wins over the model's."""
        write_json(folder / DESCRIPTION_FILE, {})
        if model_folder:
            copy_files(model_folder, model_files(model_folder), folder / MODEL, link_or_copy)
        made = cls(folder, "cpu")
        made.ensure(modality, encoder)
        source = made.source(modality)
        if isinstance(source, ChainScorer) and len(source.chain.levels[-1]) > 1:
            raise InputError("This model has a backbone for each parent, and no one space to search. Add --encoder.")

    def ensure_text_tower(self) -> None:
        """For a gallery of photos. A model from another machine still searches by photo where that cannot be had."""
        if self.is_dual or not (isinstance(source := self.source("image"), ExtractorScorer) and _is_siglip(source)):
            return
        try:
            with filling(self.folder / TOWER, last="") as draft:
                _save_text_tower(source.network.encoder.settings.name, draft)
            self.is_dual = True
        except InputError as error:
            if "image" in self.own:
                raise
            say(f"{error} For the best search by title, run this command again where it can be loaded.")

    def ensure(self, modality: Modality, name: str | None = None) -> None:
        if self.offers(modality) and not name:
            return
        local: dict[str, Any] = {}
        if name and Path(name).is_dir():
            name, local = str(Path(name).absolute()), {"weights": Path(name).absolute()}
        settings: Extractor = Image(encoder=ImageEncoder(name=name or DUAL_ENCODER, **local))
        if modality == "text":
            settings = Text(encoder=TextEncoder(name=name, **local) if name else TextEncoder())
        say(f"Indexing {'photos' if modality == 'image' else 'titles'} with {settings.encoder.name}")
        (self.folder / modality).mkdir(exist_ok=True)
        with torch.random.fork_rng(devices=[]):
            self.own[modality] = ExtractorScorer(ExtractorNetwork(settings, leaves=1)).save(self.folder / modality)
        write_json(self.folder / DESCRIPTION_FILE, self.own)

    @cached_property
    def model(self) -> Model | None:
        return Model(self._stored(MODEL), self.device) if self.has_model else None

    def _stored(self, name: str) -> Path:
        """Networks load when they are first needed."""
        if not self.folder.exists():
            raise InputError(f"{self.folder.parent} was moved, or built anew with other networks. Open it again.")
        return self.folder / name

    def offers(self, modality: Modality) -> bool:
        return modality in self.own or _of_model(self.model, modality) is not None

    def source(self, modality: Modality) -> Source:
        if modality not in self._sources:
            source = None if modality in self.own else _of_model(self.model, modality)
            if not source:
                loader = Loader(self.folder, Taxonomy([("unused",)]), self.device)
                with torch.random.fork_rng(devices=[]):
                    source = extractor.load(self._stored(modality), self.own[modality], loader)
            self._sources[modality] = source
        return self._sources[modality]

    def width(self, modality: Modality) -> int:
        source = self.source(modality)
        return source.chain.encoder.width if isinstance(source, ChainScorer) else source.network.encoder.width

    def embed(self, batch: Batch, modality: Modality) -> tuple[np.ndarray, np.ndarray]:
        """A unit vector for each row, and which rows have one. The model's scores of this batch reuse the work."""
        source = self.source(modality)
        if isinstance(source, ExtractorScorer):
            source.use_bf16()
        features, present = source.features(batch)
        return F.normalize(features).numpy(), present.numpy()

    @cached_property
    def _text_tower(self) -> tuple[Any, Any]:
        from transformers import AutoTokenizer, SiglipTextModel

        dtype, folder = torch.bfloat16 if has_bf16(self.device) else torch.float32, self._stored(TOWER)
        with loading(TextEncoder(name="of this index", weights=folder)), quiet_transformers():
            return SiglipTextModel.from_pretrained(folder, dtype=dtype).to(self.device), AutoTokenizer.from_pretrained(
                folder
            )

    @torch.no_grad()
    def embed_as_photos(self, titles: list[str]) -> np.ndarray:
        """SigLIP learnt from lower-case texts, padded to its full length and with no mask."""
        tower, tokenizer = self._text_tower
        length = tower.config.max_position_embeddings
        texts = [title[: CHARACTERS_PER_TOKEN * length].lower() for title in titles]
        tokens: Tensor = torch.tensor(
            tokenizer(texts, padding="max_length", truncation=True, max_length=length)["input_ids"]
        )
        parts = [
            tower(input_ids=part.to(self.device)).pooler_output.float().cpu() for part in tokens.split(TEXTS_AT_ONCE)
        ]
        return F.normalize(torch.cat(parts)).numpy()


def _save_text_tower(name: str, folder: Path) -> None:
    from transformers import AutoTokenizer, SiglipTextModel

    settings = TextEncoder(name=name)
    with loading(settings), quiet_transformers():
        tower, report = cast(Any, SiglipTextModel.from_pretrained(name, output_loading_info=True))
        if report["missing_keys"]:
            raise InputError(f"{name} lacks the weights of its text tower.")
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        tower.bfloat16().save_pretrained(folder)  # most of it is a vocabulary of 256,000
        tokenizer.save_pretrained(folder)


def _is_siglip(source: ExtractorScorer) -> bool:
    """Fine-tuning would have taken the photos' tower away from its text tower."""
    encoder = source.network.encoder
    kind = getattr(getattr(encoder.network, "config", None), "model_type", "")
    return kind == "siglip_vision_model" and not source.network.settings.fine_tune
