"""From a model's description to its scorer."""

from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from pmtl_lightning.errors import InputError
from pmtl_lightning.model.folder import MEMBERS
from pmtl_lightning.model.scorer import Scorer
from pmtl_lightning.taxonomy import Taxonomy

KINDS = ("chain", "ngram", "extractor", "head", "fusion")


@dataclass
class Loader:
    """Loads the model in `folder`. Its members, and theirs, are side by side under `members/`, and load once each."""

    folder: Path
    taxonomy: Taxonomy
    device: torch.device
    exact: bool = False  # in float32, whatever the model asks for
    loaded: dict[str, Scorer] = field(default_factory=dict)

    def load(self, description: dict[str, Any], member: str = "") -> Scorer:
        """Each kind of model has a module of its name, which is imported only when it is needed."""
        kind = description["kind"]
        if kind not in KINDS:
            raise InputError(f"{self.folder} holds a model of the kind '{kind}'. Upgrade pmtl-stage.")
        if member not in self.loaded:
            folder = self.folder / MEMBERS / member if member else self.folder
            self.loaded[member] = import_module(f"pmtl_lightning.model.{kind}").load(folder, description, self)
        return self.loaded[member]

    def members(self, description: dict[str, Any]) -> list[Scorer]:
        return [self.load(own, name) for name, own in description["members"].items()]
