"""What `model.json` holds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pmtl_lightning.config import Columns, Modality
from pmtl_lightning.files import read_versioned, write_json
from pmtl_lightning.model.folder import MODEL_FILE, MODEL_FORMAT
from pmtl_lightning.model.remapping import RETIRED, Remapping
from pmtl_lightning.taxonomy import Node, Taxonomy, lineage


def reads_of(scorer: dict[str, Any]) -> set[Modality]:
    if "members" in scorer:
        return set().union(*map(reads_of, scorer["members"].values()))
    return {scorer.get("reads") or ("image" if scorer["kind"] == "chain" else "text")}


@dataclass(frozen=True)
class Manifest:
    """`scorer` is the description that the model's kind wrote. `sizes` has each leaf's number of training rows."""

    taxonomy: Taxonomy
    columns: Columns
    scorer: dict[str, Any]
    titles: bool
    root: str | None
    sizes: list[int]
    remapping: Remapping | None = None

    @property
    def reads(self) -> set[Modality]:
        return reads_of(self.scorer)

    @property
    def trained(self) -> Taxonomy:
        """The tree whose leaves the scorer scores."""
        return self.remapping.trained if self.remapping else self.taxonomy

    def renamed(self) -> dict[Node, Node]:
        """Today's names for the nodes of the tree that was trained on, where they have changed."""
        pairs = zip(self.trained.leaves, self.remapping.targets, strict=True) if self.remapping else ()
        moves = [(leaf, self.taxonomy.leaves[target]) for leaf, target in pairs if target != RETIRED]
        return {node: new[: len(node)] for leaf, new in moves for node in lineage(leaf)} | dict(moves)

    def save(self, folder: Path) -> None:
        stored: dict[str, Any] = {"columns": self.columns.model_dump(), "taxonomy": self.taxonomy.to_json()}
        stored["remapping"] = self.remapping and self.remapping.to_json()
        write_json(folder / MODEL_FILE, {"format": MODEL_FORMAT, **vars(self), **stored})

    @classmethod
    def load(cls, folder: Path) -> Self:
        stored = read_versioned(folder / MODEL_FILE, MODEL_FORMAT)
        del stored["format"]
        stored.update(columns=Columns(**stored["columns"]), taxonomy=Taxonomy.from_json(stored["taxonomy"]))
        stored["remapping"] = stored["remapping"] and Remapping.from_json(stored["remapping"])
        return cls(**stored)
