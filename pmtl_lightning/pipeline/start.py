"""An earlier run's stage as the start of a new one. The new stage's record holds it, so a resumed job agrees."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pmtl_lightning.errors import InputError
from pmtl_lightning.pipeline.run_folder import Record, RunFolder

# Of a full training. Each hundredth of the rows that is new or changed adds two hundredths.
LEAST_SHARE = 0.2


def start_record(run: RunFolder, name: str, changed_share: float = 0) -> Record:
    output, share = (run.finished(name) or {})["output"], min(1, LEAST_SHARE + 2 * changed_share)
    return {"folder": str(run.stage(name).resolve()), "output": output, "share": round(share, 3)}


@dataclass(frozen=True)
class Start:
    folder: Path
    share: float
    pretrained: dict[str, str]

    @classmethod
    def of(cls, record: Record | None) -> Self | None:
        if not record:
            return None
        folder = Path(record["folder"])
        now = RunFolder(folder.parent).finished(folder.name) or {}
        if now.get("output") != record["output"]:
            raise InputError(
                f"{folder.name} began from {folder}, which is gone or has changed. "
                f"Put it back, or delete {folder.name}.partial in this run's folder."
            )
        return cls(folder, record["share"], now.get("pretrained", {}))
