"""What a command asks for, resolved: the recipe, the run folder and the automatic choices."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pmtl_lightning.catalog.origins import Origin
from pmtl_lightning.config import Config, Data
from pmtl_lightning.errors import InputError, unknown_name
from pmtl_lightning.pipeline.cache import Cache
from pmtl_lightning.pipeline.run_folder import RunFolder
from pmtl_lightning.placement import has_gpu
from pmtl_lightning.recipes import Layer, Recipe, user_layers
from pmtl_lightning.taxonomy import MAX_DEPTH
from pmtl_lightning.training.tracking import sweep_trial

LARGE_FOR_A_CPU = 12_000  # photos


@dataclass(frozen=True)
class Job:
    """`layers` are the user's settings, in the order in which they apply. `lenders` are the runs of `--from`.

    `tables` is set by `update`, whose rows come from several.
    """

    layers: list[Layer]
    target: str | None = None
    force: bool = False
    lenders: tuple[RunFolder, ...] = ()
    tables: tuple[Origin, ...] = ()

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
        from_run: str | os.PathLike[str] | None = None,
        wandb: bool = False,
    ) -> Self:
        if "://" in str(out):
            raise InputError(f"A run folder is on a disk, and {out} is a URL.")
        paths = {"data.table": data, "out": out, "recipe": recipe}
        named: dict[str, Any] = {key: os.fspath(path) for key, path in paths.items() if path is not None}
        if devices is not None:
            named["machine.devices"] = devices
        configs = [configs] if isinstance(configs, str | Path) else configs
        lenders = (RunFolder(Path(from_run)),) if from_run else ()
        for lender in (lender for lender in lenders if not lender.choices()):
            raise InputError(f"--from takes a run folder, such as runs/default, and {lender.path} is not one.")
        job = cls(user_layers(configs, {**(settings or {}), **named}), stage, force, lenders)
        if wandb and job.config.wandb.mode == "none":
            job = job.under({"wandb": {"mode": "online"}})
        if stage and stage not in job.recipe.steps(MAX_DEPTH):
            raise unknown_name("stage", stage, job.recipe.steps(3))
        return job

    @cached_property
    def folder(self) -> RunFolder:
        path = self.config.out or Path("runs", Path(self.config.recipe).stem)
        if trial := sweep_trial():  # the agent gives every trial the same --out
            path = (self.config.out or Path("runs", "trials")) / trial
        if path.exists() and not path.is_dir():
            raise InputError(f"The run folder {path} is a file.")
        table = None if self.config.data.layout else self.config.data.table
        if isinstance(table, Path) and path.resolve().is_relative_to(table.resolve()):
            raise InputError(f"The run folder {path} would become a part of the catalog {table}. Name another --out.")
        return RunFolder(path)

    @cached_property
    def cache(self) -> Cache:
        machine, lent = self.config.machine, tuple(lender.cache for lender in self.lenders)
        return Cache(machine.cache or self.folder.path / "cache", machine.cache_gb * 1e9, lent)

    @property
    def updates(self) -> bool:
        """If so, no encoder learns."""
        return bool(self.tables)

    @property
    def origins(self) -> tuple[Origin, ...]:
        return self.tables or (Origin(self.data),)

    def under(self, layer: Layer) -> Self:
        return replace(self, layers=[*self.layers, layer])

    def sized(self, count_photos: Callable[[], int]) -> Self:
        """The job with its profile chosen. The first run chooses, and later ones follow it on any machine."""
        if self.config.profile != "auto":
            return self
        accelerator = self.config.machine.accelerator
        on_gpu = accelerator == "cuda" or (accelerator == "auto" and has_gpu())
        profile = next(filter(None, (run.choices().get("profile") for run in (self.folder, *self.lenders))), None)
        profile = profile or ("gpu" if on_gpu else "cpu-large" if count_photos() > LARGE_FOR_A_CPU else "cpu")
        return self.under({"profile": profile})

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe.resolve(self.layers)

    @property
    def config(self) -> Config:
        return self.recipe.config

    @cached_property
    def data(self) -> Data:
        """The catalog as this recipe reads it. One that has no stage for photos never opens them."""
        data = self.config.data
        if data.always_open_photos or any("image" in step.reads for step in self.recipe.steps(1).values()):
            return data
        return data.model_copy(update={"columns": data.columns.model_copy(update={"image": []})})
