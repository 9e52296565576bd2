"""`update`: a new run folder from an old one, with added rows or a changed tree. No encoder learns."""

import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any

from pmtl_lightning.catalog.origins import Origin
from pmtl_lightning.catalog.prepared import TAXONOMY_FILE, Prepared
from pmtl_lightning.catalog.revision import Revision
from pmtl_lightning.config import Extractor, Fusion, Level, Location
from pmtl_lightning.errors import InputError
from pmtl_lightning.files import copy_files, digest, filling, is_vacant, link_or_copy, read_json, write_json
from pmtl_lightning.graph import SIDES, Step
from pmtl_lightning.model.folder import RUN_FILE
from pmtl_lightning.pipeline.building import build_stages
from pmtl_lightning.pipeline.job import Job
from pmtl_lightning.pipeline.launch import on_ranks
from pmtl_lightning.pipeline.plan import SOURCES_FILE, Planner, earlier_rows
from pmtl_lightning.pipeline.prepare import SUMMARY_FILE, TARGETS_FILE, write_findings
from pmtl_lightning.pipeline.run_folder import CACHE_SETTINGS, METRICS_FILE, REPORT_FILE, Record, RunFolder, run_of
from pmtl_lightning.pipeline.start import start_record
from pmtl_lightning.taxonomy import Node, Taxonomy, show

UPDATE_FILE = "update.json"
COMPARED = ("rows", "accuracy", "macro_f1")


class _Planner(Planner):
    """Every stage starts from the old run's, whose record says what it was made of."""

    def __init__(self, job: Job, adds_rows: bool) -> None:
        super().__init__(job, thorough=False)
        self.adds_rows = adds_rows

    def builder(self, step: Step) -> str:
        if not self.adds_rows:
            return "remapped"
        return "solved_chain" if isinstance(step.settings, Level) else super().builder(step)

    def start(self, step: Step) -> Record | None:
        return start_record(self.job.lenders[0], step.name)

    def wanted(self, step: Step) -> Record:
        old = (self.job.lenders[0].finished(step.name) or {})["inputs"]
        parents = {name: (self.folder.finished(name) or {})["output"] for name in step.parents}
        inputs = {name: own for name, own in old.items() if name in ("repeat", "the weights file")} | parents
        return {"kind": step.settings.kind, "settings": step.settings.model_dump(mode="json"), "inputs": inputs}


def update(source: Path, out: Path, add: Location | None, mapping_file: Location | None) -> dict[str, Any]:
    if not (add or mapping_file):
        raise InputError("Name what has changed: --add TABLE, --mapping FILE, or both.")
    old, target = run_of(source, "update")
    out = out.resolve()
    if not is_vacant(out):
        raise InputError(f"{out} exists already. An update replaces nothing, so name a new folder.")
    if out.is_relative_to(old.path):
        raise InputError(f"{out} is inside the old run. Name another folder.")
    revision = _revision(old, add.absolute() if isinstance(add, Path) else add, mapping_file)
    steps = list(_steps(old, target, revision, {}).values())
    targets = {} if add else {step.name: _targets(step, revision) for step in steps}
    with filling(out, last=RUN_FILE) as draft:  # all that can be refused has been, before torch loads
        new = RunFolder(draft)
        _prepare(old, new, revision, targets)
        _build(old, new, revision, steps)
        summary = _summary(old, new, revision, target, out.name)
        write_json(draft / UPDATE_FILE, summary)
    return summary


def _revision(old: RunFolder, add: Location | None, mapping_file: Location | None) -> Revision:
    folder, seed = old.stage("prepare"), (old.finished("prepare") or {})["seed"]
    origins = [Origin.from_json(own) for own in read_json(folder / SOURCES_FILE)["origins"]]
    return Revision(
        earlier_rows(old), Taxonomy.from_json(read_json(folder / TAXONOMY_FILE)), origins, seed, add, mapping_file
    )


def _steps(old: RunFolder, name: str, revision: Revision, found: dict[str, Step]) -> dict[str, Step]:
    """The stage and those that it needs, parents first. A level holds the levels above it, and needs none."""
    record = old.finished(name) or {}
    step = Step.from_record(name, record)
    settings = step.settings
    if isinstance(settings, Level):
        is_cut = step.depth < max(map(len, revision.moved))
        step = replace(step, parents=("prepare",), depth=step.depth * is_cut)
        if revision.table and settings.backbones == "per-parent":
            raise InputError(f"{name} has a backbone for each parent, and so cannot take rows. Use `run --from`.")
    for parent in step.parents:
        if (old.finished(parent) or {}).get("output") != record["inputs"][parent]:
            raise InputError(f"{old.stage(parent)} has changed since {name} was built. Finish that `run` first.")
        if parent != "prepare" and parent not in found:
            _steps(old, parent, revision, found)
    if revision.table and isinstance(settings, Level | Extractor) and not settings.shots:
        step = replace(step, fit_on=SIDES)  # a solved head is fit by folds
    if revision.new_leaves and isinstance(settings, Fusion):
        # A neural fusion could not learn a leaf from its one held-out row.
        step = replace(step, settings=settings.model_copy(update={"methods": ["scores"]}))
    found[name] = step
    return found


def _targets(step: Step, revision: Revision) -> list[int]:
    """For each leaf of the stage's model, the new one that takes its probability, or -1."""
    depth = step.depth or None
    tree = revision.tree.cut(depth) if depth else revision.tree
    ends: dict[Node, set[Node]] = {}
    for leaf, new in revision.moved.items():
        ends.setdefault(leaf[:depth], set()).update([new[:depth]] * bool(new))
    if node := next((node for node, own in ends.items() if len(own) > 1), None):
        raise InputError(
            f"{step.name} stops at level {depth}, where this mapping splits '{show(node)}'. "
            "A split needs examples, in --add TABLE."
        )
    return [tree.leaf_index[own.pop()] if own else -1 for own in ends.values()]


def _prepare(old: RunFolder, new: RunFolder, revision: Revision, targets: dict[str, list[int]]) -> None:
    record, found = old.finished("prepare") or {}, revision.survey()
    started = {key: record[key] for key in ("kind", "settings", "seed", "step")}
    # The second input keeps `run --from` from taking these stages as they are, though its table has the same rows.
    inputs = {"the data": found.digest(), "an update": True}
    new.begin("prepare", {**started, "id": uuid.uuid4().hex[:12], "inputs": inputs}, resume=False)
    Prepared(found.rows, found.taxonomy).save(folder := new.partial("prepare"))
    write_findings(found, folder)
    origins = [own.to_json() for own in revision.origins]
    stored = {"request": "update", "catalog": {"has_ids": found.has_ids}, "sources": vars(found.sources)}
    write_json(folder / SOURCES_FILE, stored | {"origins": origins})
    write_json(folder / TARGETS_FILE, targets)
    new.finish("prepare", {"output": digest(inputs), "seconds": 0})


def _build(old: RunFolder, new: RunFolder, revision: Revision, steps: list[Step]) -> None:
    choices, target, data = old.choices(), steps[-1].name, revision.origins[0].data
    machine = {key: choices[key] for key in CACHE_SETTINGS if key in choices}
    new.remember(target=target, profile=choices["profile"], **machine)
    if not choices["cache"]:  # so that the next update needs neither the old run nor the old photos
        shards = old.cache.glob(f"{'features' if revision.table else '*'}-*/[!.]*.*")
        copy_files(old.cache, (shard.relative_to(old.cache) for shard in shards), new.cache, link_or_copy)
    layer = {
        "out": new.path,
        "seed": (old.finished("prepare") or {})["seed"],
        "repeat": (old.finished(target) or {})["inputs"].get("repeat", 0),
        "profile": choices["profile"],
        "machine": machine,
        "data": {"columns": data.columns, "root": data.root},
    }
    job = Job([layer], lenders=(old,), tables=tuple(revision.origins))
    planner = _Planner(job, adds_rows=bool(revision.table))
    on_ranks(job.config.machine, lambda ranks: build_stages(job, steps, ranks, planner))


def _summary(old: RunFolder, new: RunFolder, revision: Revision, target: str, name: str) -> dict[str, Any]:
    """This also writes the report, with the old model as its baseline."""
    from pmtl_lightning.evaluation.baseline import against
    from pmtl_lightning.pipeline.reporting import cases_of, report_of

    report, old_rows = report_of(new, target, revision.origins), revision.earlier.rows
    depth, place_of = report.manifest.taxonomy.depth, {row.number: place for place, row in enumerate(old_rows)}
    numbered = ((revision.was.get(revision.rows[case.place].number), case) for case in report.cases)
    shared = {place_of[was]: case._replace(id=case.id or f"row {was + 1}") for was, case in numbered if was is not None}
    theirs = {
        shared[case.place].id: [revision.mapping(case.outcome.predicted)[:depth]]
        for case in cases_of(old.stage(target), old_rows, list(shared))
    }
    paired = against(theirs, list(shared.values()), depth) if shared else None
    figures = {**report.figures, "baseline": paired} if paired else report.figures
    replace(report, title=f"{name} / {target}", figures=figures).write(new.path / REPORT_FILE)
    before, after = (read_json(run.stage(target) / METRICS_FILE) for run in (old, new))
    side = "test" if "test" in before and "test" in after else "held-out"
    return {
        "target": target,
        **revision.changes(),
        "findings": read_json(new.stage("prepare") / SUMMARY_FILE)["findings"],
        "side": side,
        "before": {key: before[side][key] for key in COMPARED},
        "after": {key: after[side][key] for key in COMPARED},
        "paired": paired,
    }
