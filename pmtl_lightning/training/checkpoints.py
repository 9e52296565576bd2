"""A training's last two checkpoints. If the newer one is damaged, training goes on from the other.

Lightning's own checkpoints go through the system's temporary folder, and its loops cannot resume mid-epoch.
"""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pmtl_lightning.errors import InputError
from pmtl_lightning.files import replacing
from pmtl_lightning.progress import say


def _is_whole(path: Path) -> bool:
    """torch writes a checksum for each tensor, and does not check them as it loads."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return archive.testzip() is None
        except Exception:  # a damaged directory fails in many ways
            return False


@dataclass(frozen=True)
class Checkpoints:
    newer: Path

    @property
    def older(self) -> Path:
        return self.newer.with_suffix(".previous.ckpt")

    def save(self, state: dict[str, Any]) -> None:
        with replacing(self.newer) as draft:
            with draft.open("wb") as file:
                torch.save(state, file)
            if self.newer.exists():
                self.newer.replace(self.older)

    def last_good(self) -> Path | None:
        found = [path for path in (self.newer, self.older) if path.exists()]
        good = next(filter(_is_whole, found), None)
        if found and not good:
            raise InputError(
                f"No checkpoint can be read: {' and '.join(map(str, found))} {'are' if found[1:] else 'is'} damaged. "
                f"Delete {self.newer.parent} to train that stage from its start."
            )
        if found and good != found[0]:
            say(f"{self.newer} is damaged. Going on from the checkpoint before it.")
            self.newer.unlink()  # or the next save would put it in the good one's place
        return good

    @staticmethod
    def load(path: Path) -> dict[str, Any]:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
