"""Where a model is, given its own folder or a run folder. Importing this does not import torch."""

from pathlib import Path

from pmtl_lightning.errors import InputError
from pmtl_lightning.files import read_versioned

MODEL_FILE = "model.json"
MODEL_FORMAT = 1
CALIBRATION_FILE = "calibration.json"
EXPORT_FILE = "export.json"
MEMBERS, ONNX = "members", "onnx"
RUN_FILE = "run.json"
RUN_FORMAT = 1
UNFINISHED_SUFFIXES = (".partial", ".replaced")


def _holds_model(folder: Path) -> bool:
    return (folder / MODEL_FILE).is_file() and not folder.name.endswith(UNFINISHED_SUFFIXES)


def find_model(path: Path) -> Path:
    """The folder of the model that `path` means. A run folder means the target of its latest run."""
    if _holds_model(path):
        return path
    if (path / RUN_FILE).is_file():
        run, stage = path, read_versioned(path / RUN_FILE, RUN_FORMAT)["target"]
        if stage and _holds_model(run / stage):
            return run / stage
        problem = (
            f"The latest run in {run} has not finished its target, {stage}." if stage else f"{run} has no model yet."
        )
    elif (path.parent / RUN_FILE).is_file():
        run, problem = path.parent, f"{path} is not a finished model."
    else:
        raise InputError(f"There is no model at {path}. Name a run folder, such as runs/default, or a stage in one.")
    finished = ", ".join(str(folder) for folder in sorted(run.iterdir()) if _holds_model(folder))
    raise InputError(
        f"{problem} "
        + (f"These stages are finished: {finished}." if finished else "No stage with a model is finished.")
    )


def model_files(folder: Path) -> list[Path]:
    """What a model needs of its folder, relative to it. The rest are records of its training."""

    def needed(file: Path) -> bool:
        if len(file.parts) > 1:
            return file.parts[0] != ONNX
        weights = file.suffix == ".safetensors" and not file.name.endswith("unseen.safetensors")
        return weights or file.name in (MODEL_FILE, CALIBRATION_FILE)

    return list(filter(needed, (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())))
