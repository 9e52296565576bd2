"""Which stages a target needs, and the state of each. Planning writes nothing and does not import torch."""

import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pmtl_lightning.catalog.origins import Origin
from pmtl_lightning.catalog.row import Earlier
from pmtl_lightning.catalog.sources import Sources
from pmtl_lightning.catalog.splits import TEST
from pmtl_lightning.catalog.survey import Survey, survey
from pmtl_lightning.config import Columns, Extractor, Level, Prepare, Stage
from pmtl_lightning.errors import InputError
from pmtl_lightning.files import digest, read_json, write_json
from pmtl_lightning.graph import Step, is_quick
from pmtl_lightning.pipeline.cache import estimate_bytes, gigabytes
from pmtl_lightning.pipeline.job import Job
from pmtl_lightning.pipeline.pretrained import cached_weights, local_weights
from pmtl_lightning.pipeline.run_folder import Record, RunFolder
from pmtl_lightning.pipeline.start import start_record
from pmtl_lightning.progress import say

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


def _defaults(settings: Stage) -> dict[str, Any]:
    if isinstance(settings, Prepare):
        return {"columns": Columns().model_dump()}
    return type(settings).model_construct().model_dump(mode="json")


def earlier_rows(run: RunFolder) -> Earlier:
    from pmtl_lightning.catalog.prepared import Prepared
    from pmtl_lightning.catalog.seen import load_seen

    stored = read_json(run.stage("prepare") / SOURCES_FILE)
    records = {folder: run.finished(folder.name) or {} for folder in run.path.iterdir() if folder.is_dir()}
    tuned = [
        folder
        for folder, own in records.items()
        if own.get("kind") in ("level", "text", "image") and own["step"]["spent"]
    ]
    rows, learnt = Prepared.load(run.stage("prepare")).rows, set().union(*map(load_seen, tuned))
    return Earlier(rows, stored["catalog"]["has_ids"], stored["sources"]["converted"], learnt)


class Planner:
    """`thorough` is for `run`, which needs the photos opened anyway. `plan` opens them only to compare."""

    def __init__(self, job: Job, *, thorough: bool, like: Planner | None = None) -> None:
        """`like` has planned on the same data and seed, which spares reading them again."""
        if like:
            self.catalog = like.catalog
        self.data, self.seed, self.folder = job.data, job.config.seed, job.folder
        self._runs = (self.folder, *job.lenders)
        self._thorough = thorough or any(run.finished("prepare") or run.unfinished("prepare") for run in self._runs)
        self.lenders: dict[str, RunFolder] = {}  # by stage, once `plan` has run
        self.job = job.sized(lambda: self.catalog["photos"])

    @cached_property
    def earlier(self) -> RunFolder | None:
        """The run whose rows keep their sides: that of `--from`, or this one if it was once made so."""
        for run in (*self._runs[1:], self.folder):
            record = run.finished("prepare")
            if record and record["seed"] == self.seed and (run is not self.folder or "kept" in record):
                return run
        return None

    @cached_property
    def survey(self) -> Survey:
        found = survey(
            self.data,
            self.seed,
            open_photos=self._thorough,
            earlier=earlier_rows(self.earlier) if self.earlier else None,
        )
        if found.blockers:
            raise InputError(" ".join(found.blockers))
        return found

    @cached_property
    def _request(self) -> str:
        """Everything but the files' content that goes into a survey."""
        return digest([self.data.model_dump(mode="json"), self.seed])

    @cached_property
    def catalog(self) -> Record:
        """The catalog's digest, depth and modalities: from the run folder, as long as no file of it was touched."""
        for stored_in in (run.stage("prepare") / SOURCES_FILE for run in self._runs):
            if self.data.table and stored_in.is_file():
                stored = read_json(stored_in)
                if stored["request"] == self._request and Sources(**stored["sources"]).unchanged():
                    return dict(stored["catalog"])
        found = self.survey
        return {
            "digest": found.digest(),
            "rows": len(found.rows),
            "has_ids": found.has_ids,
            "split": digest([(row.number, row.side) for row in found.rows]),
            "has_test_rows": any(row.side == TEST for row in found.rows),
            "classes": [len({leaf[:depth] for leaf in found.taxonomy.leaves}) for depth in range(found.taxonomy.depth)],
            "depth": found.taxonomy.depth,
            "modalities": found.modalities(),
            "photos": sum(row.has("image") for row in found.rows),
        }

    @property
    def has_surveyed(self) -> bool:
        return "survey" in vars(self)

    def save_sources(self, folder: Path) -> None:
        """Record the files' stamps, so that the next plan need not read them."""
        stored = {"request": self._request, "catalog": self.catalog, "sources": vars(self.survey.sources)}
        write_json(folder / SOURCES_FILE, stored | {"origins": [Origin(self.data).to_json()]})

    @cached_property
    def steps(self) -> list[Step]:
        """The target and all that it needs, parents first."""
        depth = self.catalog["depth"]
        graph = self.job.recipe.steps(depth, self.catalog["modalities"])
        everything = self.job.recipe.steps(depth)
        # A template among the outputs stands for its deepest level.
        outputs = [name if name in everything else f"{name}{depth}" for name in self.job.config.outputs]
        names = [self.job.target] if self.job.target else outputs or list(everything)[-1:]
        name = next((name for name in names if name in graph), names[0])
        if name not in everything:
            raise InputError(f"There is no {name}: the taxonomy is {depth} deep. The stages are: {', '.join(graph)}.")
        if name not in graph:
            raise self._unsuited(everything[name])
        needed = {name}
        for step in reversed(graph.values()):
            if step.name in needed:
                needed.update(step.parents)
                self._check_backbones(step)
        return [step for step in graph.values() if step.name in needed]

    def _check_backbones(self, step: Step) -> None:
        if isinstance(step.settings, Level) and step.settings.backbones == "per-parent":
            parents, limit = self.catalog["classes"][step.depth - 1], step.settings.max_backbones
            if parents > limit:
                raise InputError(
                    f"{step.name} would train {parents:,} backbones, one for each parent, which is over the limit of "
                    f"{limit:,} (stages.{step.name}.max_backbones)."
                )

    def _unsuited(self, step: Step) -> InputError:
        needs, has = ("photos", "text") if "image" in step.reads else ("text", "photos")
        command = shlex.join(["pmtl-stage", "run", "--data", str(self.data.table)])
        return InputError(
            f"{step.name} learns from {needs}, and the catalog has none that can be read. "
            f"`{command}` learns from its {has}."
        )

    def wanted(self, step: Step) -> Record:
        """The stage's fingerprint, in parts, so that a difference can be named."""
        settings = step.settings.model_dump(mode="json")
        parents = {parent: self.lenders.get(parent, self.folder).finished(parent) for parent in step.parents}
        inputs = {parent: (record or {}).get("output") for parent, record in parents.items()}
        if self.job.config.repeat:
            inputs["repeat"] = self.job.config.repeat
        if isinstance(step.settings, Prepare):
            settings = {"seed": self.seed, "columns": self.data.columns.model_dump()}
            inputs = {"the data": self.catalog["digest"]}
        elif isinstance(step.settings, Level | Extractor) and (weights := step.settings.encoder.weights):
            inputs["the weights file"] = local_weights(weights)
            settings["encoder"]["weights"] = weights.name
        return {"kind": step.settings.kind, "settings": settings, "inputs": inputs}

    def builder(self, step: Step) -> str:
        """The module of this package that builds the stage."""
        return "extractor" if isinstance(step.settings, Extractor) else step.settings.kind

    def start(self, step: Step) -> Record | None:
        """The lender's stage of the same settings, if it learnt from the rows whose sides this run has kept."""
        kept = (self.folder.finished("prepare") or {}).get("kept", {})
        for lender in self.job.lenders if kept and isinstance(step.settings, Level | Extractor) else ():
            lent = lender.finished(step.name)
            if not lent or lent["inputs"]["prepare"] != kept["from"] or self._changes(step, lent, step.parents):
                continue
            if not all((self.folder.finished(name) or {})["start"] for name in step.inputs):
                return None  # its weights would meet features that they have never seen
            if leaked := not is_quick(step.settings) and set(kept["left"]) & set(step.spent):
                say(
                    f"{step.name} starts afresh: your split now holds out {min(leaked)} rows that {lender.path} learnt."
                )
            else:
                return start_record(lender, step.name, kept["changed_share"])
        return None

    def _changes(self, step: Step, stored: Record, excused: Collection[str] = ()) -> list[str]:
        wanted = self.wanted(step)
        wanted["inputs"] |= {name: stored["inputs"].get(name) for name in excused}
        old, new = dict(_flat(stored["settings"])), dict(_flat(wanted["settings"]))
        # A setting that is newer than the stage had its default then.
        old = dict(_flat(_defaults(step.settings))) | old
        changes = [f"{key}: {old.get(key)} -> {value}" for key, value in new.items() if old.get(key) != value]
        if stored["kind"] != wanted["kind"]:
            changes = [f"kind: {stored['kind']} -> {wanted['kind']}"]
        changes += [f"{name} is no longer an input" for name in stored["inputs"] if name not in wanted["inputs"]]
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
            settled = [name for name, own in statuses.items() if own.state == "done" or name in self.lenders]
            unsettled = [parent for parent in step.parents if parent not in settled]
            status = self.status(step, unsettled)
            for lender in self.job.lenders if status.state != "done" and not unsettled else ():
                if (lent := lender.finished(step.name)) and not self._changes(step, lent):
                    self.lenders[step.name] = lender
                    if status.state != "stale":
                        status = Status(step.name, "pending", f"is taken from {lender.path}")
                    break
            statuses[step.name] = status
        return list(statuses.values())

    def plan_with_sizes(self) -> list[Status]:
        """The plan, with what each stage that has yet to start will add to the cache."""
        statuses, cache = self.plan(), self.job.cache
        sizes = estimate_bytes(self.steps, self.catalog["rows"])
        if total := sum(sizes.values()):
            say(f"These stages cache about {gigabytes(total)} in {cache.path}, whose cap is {gigabytes(cache.cap)}.")
        return [
            replace(status, why=f"{status.why}; caches about {gigabytes(sizes[status.stage])}")
            if sizes[status.stage] and status.state == "pending" and status.stage not in self.lenders
            else status
            for status in statuses
        ]
