"""What a command asks for, resolved: the recipe, the run folder and the automatic choices."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pmtl_lightning.config import Config, Data
from pmtl_lightning.errors import InputError, unknown_name
from pmtl_lightning.pipeline.run_folder import RunFolder
from pmtl_lightning.recipes import Layer, Recipe, user_layers
from pmtl_lightning.taxonomy import MAX_DEPTH


def _has_gpu() -> bool:
    """Asks the driver's files, since planning does not import torch."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(Path("/dev").glob("nvidia[0-9]*"))


@dataclass(frozen=True)
class Job:
    """`layers` are the user's settings, in the order in which they apply."""

    layers: list[Layer]
    target: str | None = None
    force: bool = False

    @classmethod
    def of(
        cls,
        stage: str | None = None,
        *,
        data: str | os.PathLike[str] | None = None,
        out: str | os.PathLike[str] | None = None,
        recipe: str | os.PathLike[str] | None = None,
        configs: str | Sequence[str | Path] = (),
        settings: Mapping[str, Any] | None = None,
        devices: int | None = None,
        force: bool = False,
    ) -> Self:
        paths = {"data.table": data, "out": out, "recipe": recipe}
        named: dict[str, Any] = {key: os.fspath(path) for key, path in paths.items() if path is not None}
        if devices is not None:
            named["machine.devices"] = devices
        configs = [configs] if isinstance(configs, str | Path) else configs
        job = cls(user_layers(configs, {**(settings or {}), **named}), stage, force)
        if stage and stage not in job.recipe.steps(MAX_DEPTH):
            raise unknown_name("stage", stage, job.recipe.steps(3))
        return job

    @cached_property
    def _before_profile(self) -> Config:
        return Recipe.resolve(self.layers, profile="").config

    @cached_property
    def folder(self) -> RunFolder:
        config = self._before_profile
        path = config.out or Path("runs", Path(config.recipe).stem)
        if path.exists() and not path.is_dir():
            raise InputError(f"The run folder {path} is a file.")
        return RunFolder(path)

    @cached_property
    def profile(self) -> str:
        """Which of the recipe's sizes to use. The first run chooses, and later ones follow it on any machine."""
        config = self._before_profile
        if config.profile != "auto":
            return config.profile
        accelerator = config.machine.accelerator
        on_gpu = accelerator == "cuda" or (accelerator == "auto" and _has_gpu())
        return str(self.folder.choices().get("profile", "gpu" if on_gpu else "cpu"))

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe.resolve(self.layers, self.profile)

    @property
    def config(self) -> Config:
        return self.recipe.config

    @cached_property
    def data(self) -> Data:
        """The catalog as this recipe reads it. One that has no stage for photos never opens them."""
        data = self.config.data
        if any("image" in step.reads for step in self.recipe.steps(1).values()):
            return data
        return data.model_copy(update={"columns": data.columns.model_copy(update={"image": []})})
