"""Which stages a target needs, and the state of each. Planning writes nothing and does not import torch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pmtl_lightning.catalog.sources import Sources
from pmtl_lightning.catalog.survey import Survey, survey
from pmtl_lightning.config import Level, Prepare
from pmtl_lightning.errors import InputError
from pmtl_lightning.files import digest, read_json, write_json
from pmtl_lightning.pipeline.job import Job
from pmtl_lightning.pipeline.pretrained import cached_weights, local_weights
from pmtl_lightning.pipeline.run_folder import Record
from pmtl_lightning.recipes import Step

SOURCES_FILE = "sources.json"


@dataclass(frozen=True)
class Status:
    stage: str
    state: Literal["done", "stale", "interrupted", "pending"]
    why: str


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


class Planner:
    """`thorough` is for `run`, which needs the photos opened anyway. `plan` opens them only to compare."""

    def __init__(self, job: Job, *, thorough: bool) -> None:
        self.job, self.folder = job, job.folder
        self._thorough = thorough or any((self.folder.finished("prepare"), self.folder.unfinished("prepare")))

    @cached_property
    def survey(self) -> Survey:
        found = survey(self.job.config.data, self.job.config.seed, open_photos=self._thorough)
        if found.blockers:
            raise InputError(" ".join(found.blockers))
        return found

    @cached_property
    def _request(self) -> str:
        """Everything but the files' content that goes into a survey."""
        return digest([self.job.config.data.model_dump(mode="json"), self.job.config.seed])

    @cached_property
    def catalog(self) -> Record:
        """The catalog's digest, depth and modalities: from the run folder, as long as no file of it was touched."""
        stored_in = self.folder.stage("prepare") / SOURCES_FILE
        if self.job.config.data.table and stored_in.is_file():
            stored = read_json(stored_in)
            if stored["request"] == self._request and Sources(**stored["sources"]).unchanged():
                return dict(stored["catalog"])
        found = self.survey
        return {"digest": found.digest(), "depth": found.taxonomy.depth, "modalities": found.modalities()}

    def save_sources(self, folder: Path) -> None:
        """Record the files' stamps, if they were read, so that the next plan need not read them."""
        if "survey" in vars(self):
            stored = {"request": self._request, "catalog": self.catalog, "sources": vars(self.survey.sources)}
            write_json(folder / SOURCES_FILE, stored)

    @cached_property
    def steps(self) -> list[Step]:
        """The target and all that it needs, parents first."""
        graph = self.job.recipe.steps(self.catalog["depth"])
        name = self.job.target or self._best_output(graph)
        if name and name not in graph:
            depth = self.catalog["depth"]
            raise InputError(
                f"There is no {name}: the catalog's taxonomy is {depth} deep. The stages are: {', '.join(graph)}."
            )
        if not name or not self._suits(graph[name]):
            raise self._no_photos(name, self._best_output(graph))
        needed = {name}
        for step in reversed(graph.values()):
            if step.name in needed:
                needed.update(step.parents)
        return [step for step in graph.values() if step.name in needed]

    def _suits(self, step: Step) -> bool:
        return not isinstance(step.settings, Level) or "image" in self.catalog["modalities"]

    def _best_output(self, graph: Mapping[str, Step]) -> str | None:
        """The first of the recipe's outputs that suits the catalog. A template stands for its deepest level."""
        outputs = self.job.config.outputs or list(graph)[-1:]
        names = (name if name in graph else f"{name}{self.catalog['depth']}" for name in outputs)
        return next((name for name in names if name in graph and self._suits(graph[name])), None)

    def _no_photos(self, name: str | None, instead: str | None) -> InputError:
        table = self.job.config.data.table
        remedy = f"`pmtl-stage run {instead} --data {table}` trains on the titles." if instead else ""
        return InputError(
            f"{name or 'This recipe'} learns from photos, and the catalog has none that can be read. "
            + (remedy or f"`pmtl-stage check {table}` says why.")
        )

    def wanted(self, step: Step) -> Record:
        """The stage's fingerprint, in parts, so that a difference can be named."""
        settings = step.settings.model_dump(mode="json")
        inputs = {parent: (self.folder.finished(parent) or {}).get("output") for parent in step.parents}
        if isinstance(step.settings, Prepare):
            settings = {"seed": self.job.config.seed, "columns": self.job.config.data.columns.model_dump()}
            inputs = {"the data": self.catalog["digest"]}
        elif isinstance(step.settings, Level) and step.settings.encoder.weights:
            inputs["the weights file"] = local_weights(step.settings.encoder.weights)
            settings["encoder"]["weights"] = step.settings.encoder.weights.name
        return {"kind": step.settings.kind, "settings": settings, "inputs": inputs}

    def _changes(self, step: Step, stored: Record) -> list[str]:
        wanted = self.wanted(step)
        old, new = dict(_flat(stored["settings"])), dict(_flat(wanted["settings"]))
        changes = [f"{key}: {old.get(key)} -> {value}" for key, value in new.items() if old.get(key) != value]
        if not (changes and isinstance(step.settings, Prepare)):  # a new seed or mapping explains a new digest
            changes += [
                f"{name} changed" for name, value in wanted["inputs"].items() if stored["inputs"].get(name) != value
            ]
        used = stored.get("pretrained", {})
        return changes + [f"{name} has new weights" for name, now in cached_weights(used).items() if used[name] != now]

    def status(self, step: Step, unsettled: list[str]) -> Status:
        """`unsettled` are the stage's parents that are not done."""
        name = step.name
        finished, unfinished = self.folder.finished(name), self.folder.unfinished(name)

        def changes(stored: Record) -> list[str]:
            return [f"{unsettled[-1]} has to run again"] if unsettled else self._changes(step, stored)

        if finished and not changes(finished):
            return Status(name, "done", "up to date")
        if unfinished and not changes(unfinished):
            goes_on = "goes on from its checkpoint" if self.folder.has_progress(name) else "starts again"
            return Status(name, "interrupted", f"was cut off, and {goes_on}")
        if at_stake := finished or (unfinished if self.folder.has_progress(name) else None):
            return Status(name, "stale", "; ".join(changes(at_stake)))
        return Status(name, "pending", "has not run")

    def plan(self) -> list[Status]:
        statuses: dict[str, Status] = {}
        for step in self.steps:
            unsettled = [parent for parent in step.parents if statuses[parent].state != "done"]
            statuses[step.name] = self.status(step, unsettled)
        return list(statuses.values())
