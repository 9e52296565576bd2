"""`export`: a model's own files, without the run's records, in a folder that appears only when it is whole."""

import shutil
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pmtl_lightning.errors import InputError
from pmtl_lightning.files import (
    copy_files,
    digest_files,
    filling,
    flush_tree,
    is_vacant,
    read_json,
    write_json,
)
from pmtl_lightning.model.folder import (
    CALIBRATION_FILE,
    EXPORT_FILE,
    MODEL_FILE,
    MODEL_FORMAT,
    ONNX,
    find_model,
    model_files,
)
from pmtl_lightning.pipeline.inference import trusting

if TYPE_CHECKING:
    from pmtl_lightning.catalog.inputs import Rows


def export(source: Path, out: Path, onnx: bool, trusted: Rows | None) -> dict[str, Any]:
    folder, out = find_model(source), out.resolve()
    if out.is_relative_to(folder.resolve()) or folder.resolve().is_relative_to(out):
        raise InputError(f"{out} and the model's own folder overlap. Name another folder.")
    if not is_vacant(out):
        _require_only_an_export(out)
    with filling(out, last=MODEL_FILE) as draft:
        return _write(folder, draft, onnx, trusted)


def _require_only_an_export(out: Path) -> None:
    stamp = read_json(out / EXPORT_FILE) if (out / EXPORT_FILE).is_file() else None
    own = stamp.get("files", []) if isinstance(stamp, dict) else []
    held = (path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file())
    if not own or set(held) - {*own, EXPORT_FILE}:
        raise InputError(f"{out} holds other files than an export's, which would be lost. Name a new folder.")


def _write(folder: Path, draft: Path, onnx: bool, trusted: Rows | None) -> dict[str, Any]:
    from pmtl_lightning.model.model import Model

    copy_files(folder, model_files(folder), draft, shutil.copyfile)
    model = trusting(Model(draft), trusted)  # the copy, which shows that it is whole
    model.calibration.save(draft / CALIBRATION_FILE)
    summary: dict[str, Any] = {
        "format": MODEL_FORMAT,
        "id": digest_files(*(draft / file for file in model_files(draft)))[:12],
        "written_by": f"pmtl-stage {metadata.version('pmtl-stage')}",
    }
    if onnx:
        from pmtl_lightning.model.onnx_graphs import write_graphs

        summary["onnx"] = write_graphs(Model(draft, "cpu", exact=True), draft / ONNX)
    files = sorted(path for path in draft.rglob("*") if path.is_file())
    summary["bytes"] = sum(path.stat().st_size for path in files)
    summary["files"] = [path.relative_to(draft).as_posix() for path in files]
    write_json(draft / EXPORT_FILE, summary)
    flush_tree(draft)
    return summary
