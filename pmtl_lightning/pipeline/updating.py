"""`update`: a new run folder from an old one, with added rows or a changed tree. No encoder learns."""

import uuid
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from pmtl_lightning.catalog import splits
from pmtl_lightning.catalog.mapping import Mapping, read_mapping
from pmtl_lightning.catalog.origins import Origin
from pmtl_lightning.catalog.prepared import Prepared
from pmtl_lightning.catalog.revision import Revision, additions, new_leaves
from pmtl_lightning.catalog.sources import Sources
from pmtl_lightning.catalog.survey import Survey, Surveyor
from pmtl_lightning.config import Addition, Extractor, Fusion, Level, Location
from pmtl_lightning.errors import InputError
from pmtl_lightning.files import digest, filling, link_or_copy, read_json, write_json
from pmtl_lightning.graph import SIDES, Step
from pmtl_lightning.model.folder import RUN_FILE
from pmtl_lightning.pipeline.building import build_stages
from pmtl_lightning.pipeline.job import Job
from pmtl_lightning.pipeline.launch import on_ranks
from pmtl_lightning.pipeline.plan import SOURCES_FILE, Planner, earlier_rows
from pmtl_lightning.pipeline.prepare import SUMMARY_FILE, write_findings
from pmtl_lightning.pipeline.run_folder import METRICS_FILE, REPORT_FILE, Record, RunFolder, run_of
from pmtl_lightning.pipeline.start import start_record
from pmtl_lightning.taxonomy import Node, Taxonomy, show

UPDATE_FILE = "update.json"


class _Planner(Planner):
    """Every stage starts from the old run's, whose record says what it was made of."""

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
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} exists already. An update replaces nothing, so name a new folder.")
    if out.is_relative_to(old.path):
        raise InputError(f"{out} is inside the old run. Name another folder.")
    change = _Change(old, target, add, mapping_file)
    with filling(out, last=RUN_FILE) as draft:
        return change.build(RunFolder(draft), out.name)


class _Change:
    """All that can be refused is refused here, before torch loads."""

    def __init__(self, old: RunFolder, target: str, add: Location | None, mapping_file: Location | None) -> None:
        self.old, self.target = old, target
        self.stored = read_json(old.stage("prepare") / SOURCES_FILE)
        self.origins = [Origin.from_json(own) for own in self.stored["origins"]]
        self.earlier, self.before = (
            earlier_rows(old),
            Taxonomy.from_json(read_json(old.stage("prepare") / "taxonomy.json")),
        )
        self.seed, data = (old.finished("prepare") or {})["seed"], self.origins[0].data
        addition = Addition(
            table=add.absolute() if isinstance(add, Path) else add,
            columns=data.columns,
            root=data.root,
            max_failed_photos=data.max_failed_photos,
        )
        self.table = Surveyor(addition, True, self.earlier) if add else None
        added = additions(self.table) if self.table else []
        examples = [self.before.respell(row.label) for row in added] if add else None
        self.mapping = (
            read_mapping(mapping_file, self.before, data.columns.separator, examples) if mapping_file else Mapping("")
        )
        self.moved = {leaf: self.mapping(leaf) for leaf in self.before.leaves}
        ids = self.mapping.ids(self.before.ids)
        self.revision = Revision()
        self.revision.carry(self.earlier, self.mapping)
        if self.table:
            first = max(self.earlier.rows[-1].number, self.origins[-1].first) + 1
            self.origins.append(Origin(addition, first))
            self.revision.add(
                added, self.table, self.earlier, Taxonomy(filter(None, self.moved.values()), ids), first, self.seed
            )
        self.rows = list(self.revision.rows.values())
        self.tree = Taxonomy((row.label for row in self.rows if row.side == splits.TRAIN), ids)
        if len(self.tree.leaves) < 2:
            raise InputError("The update leaves training rows in fewer than 2 categories.")
        for leaf, end in self.moved.items():
            if (
                end not in self.tree.leaf_index
                and len(below := self.tree.leaves[slice(*self.tree.spans.get(end, (0, 0)))]) == 1
            ):
                raise InputError(
                    f"Every product of '{show(leaf)}' would now be taken for '{show(below[0])}'. "
                    "A split needs examples of each part, or map that leaf to the new path."
                )
        self.new_leaves = new_leaves(list(self.moved.values()), self.tree)
        self.steps = list(self._steps(target, {}).values())
        self.targets = {} if self.table else {step.name: self._targets(step) for step in self.steps}

    def _steps(self, name: str, found: dict[str, Step]) -> dict[str, Step]:
        """The stage and those that it needs, parents first. A level holds the levels above it, and needs none."""
        record = self.old.finished(name) or {}
        step = Step.from_record(name, record)
        settings = step.settings
        if isinstance(settings, Level):
            step = replace(step, parents=("prepare",), depth=step.depth * (step.depth < self.before.depth))
            if self.table and settings.backbones == "per-parent":
                raise InputError(f"{name} has a backbone for each parent, and so cannot take rows. Use `run --from`.")
        for parent in step.parents:
            if (self.old.finished(parent) or {}).get("output") != record["inputs"][parent]:
                raise InputError(
                    f"{self.old.stage(parent)} has changed since {name} was built. Finish that `run` first."
                )
            if parent != "prepare" and parent not in found:
                self._steps(parent, found)
        if self.table and isinstance(settings, Level | Extractor) and not settings.shots:
            step = replace(step, fit_on=SIDES)  # a solved head is fit by folds
        if self.new_leaves and isinstance(
            settings, Fusion
        ):  # a neural one could not learn a leaf from one held-out row
            step = replace(step, settings=settings.model_copy(update={"methods": ["scores"]}))
        found[name] = step
        return found

    def _targets(self, step: Step) -> list[int]:
        """For each leaf of the stage's model, the new one that takes its probability, or -1."""
        depth = step.depth or None
        tree = self.tree.cut(depth) if depth else self.tree
        ends: dict[Node, set[Node]] = {}
        for leaf, new in self.moved.items():
            ends.setdefault(leaf[:depth], set()).update([new[:depth]] * bool(new))
        if node := next((node for node, own in ends.items() if len(own) > 1), None):
            raise InputError(
                f"{step.name} stops at level {depth}, where this mapping splits '{show(node)}'. "
                "A split needs examples, in --add TABLE."
            )
        return [tree.leaf_index[own.pop()] if own else -1 for own in ends.values()]

    def build(self, new: RunFolder, name: str) -> dict[str, Any]:
        from pmtl_lightning.pipeline.remapped import TARGETS_FILE

        choices, data = self.old.choices(), self.origins[0].data
        layer = {
            "out": new.path,
            "seed": self.seed,
            "profile": choices["profile"],
            "machine": {"cache": choices.get("cache")},
        }
        layer |= {"repeat": (self.old.finished(self.target) or {})["inputs"].get("repeat", 0)}
        job = Job(
            [layer | {"data": {"columns": data.columns, "root": data.root}}],
            lenders=(self.old,),
            tables=tuple(self.origins),
        )
        new.remember(target=self.target, profile=choices["profile"], cache=choices.get("cache"))
        self._prepare(new, {TARGETS_FILE: self.targets} if self.targets else {})
        if not choices.get("cache"):  # so that the next update needs neither the old run nor the old photos
            for shard in self.old.cache.glob(f"{'features' if self.table else '*'}-*/[!.]*.*"):
                (entry := new.cache / shard.parent.name).mkdir(parents=True, exist_ok=True)
                link_or_copy(shard, entry / shard.name)
        planner, builder = _Planner(job, thorough=False), "" if self.table else "remapped"
        on_ranks(job.config.machine, lambda ranks: build_stages(job, self.steps, ranks, planner, builder))
        summary = self._summary(new, name)
        write_json(new.path / UPDATE_FILE, summary)
        return summary

    def _prepare(self, new: RunFolder, files: dict[str, Any]) -> None:
        record = self.old.finished("prepare") or {}
        findings, sources = (self.table.findings, self.table.sources) if self.table else ([], Sources())
        found = Survey(len(self.rows), self.rows, self.tree, findings, [], sources, self.earlier.has_ids)
        started = {key: record[key] for key in ("kind", "settings", "seed", "step")}
        new.begin(
            "prepare",
            {**started, "id": uuid.uuid4().hex[:12], "inputs": {"the data": found.digest(), "an update": True}},
            resume=False,
        )
        Prepared(self.rows, self.tree).save(folder := new.partial("prepare"))
        write_findings(found, folder)
        stored = {
            "request": "update",
            "catalog": {"has_ids": found.has_ids},
            "origins": [own.to_json() for own in self.origins],
        }
        stored["sources"] = vars(Sources(converted={**self.earlier.converted, **sources.converted}))
        for file, content in {SOURCES_FILE: stored, **files}.items():
            write_json(folder / file, content)
        new.finish("prepare", {"output": digest([found.digest(), "update"]), "seconds": 0})

    def _summary(self, new: RunFolder, name: str) -> dict[str, Any]:
        from pmtl_lightning.evaluation.baseline import against
        from pmtl_lightning.pipeline.reporting import cases_of, report_of

        report = report_of(new, self.target, self.origins)
        depth = report.manifest.taxonomy.depth
        place_of = {row.number: place for place, row in enumerate(self.earlier.rows)}
        was = self.revision.was
        shared = [
            case._replace(id=case.id or f"row {case.place + 1}")
            for case in report.cases
            if self.rows[case.place].number in was
        ]
        before = cases_of(
            self.old.stage(self.target),
            self.earlier.rows,
            [place_of[was[self.rows[case.place].number]] for case in shared],
        )
        theirs = {
            case.id: [self.mapping(old.outcome.predicted)[:depth]] for case, old in zip(shared, before, strict=True)
        }
        paired = against(theirs, shared, depth) if shared else None
        report.title, report.figures = (
            f"{name} / {self.target}",
            {**report.figures, **({"baseline": paired} if paired else {})},
        )
        report.write(new.path / REPORT_FILE)
        ends = Counter(filter(None, self.moved.values()))
        split = {leaf for leaf in self.moved if (rule := self.mapping.rule_for(leaf)) and rule.splits}
        left = {leaf: end for leaf, end in self.moved.items() if leaf not in split}
        changed = [(leaf, end) for leaf, end in left.items() if end != leaf and end in self.tree.leaf_index]
        inner = self.tree.spans.keys() - self.tree.leaf_index.keys()
        sides = [read_json(run.stage(self.target) / METRICS_FILE) for run in (self.old, new)]
        side = "test" if "test" in sides[0] and "test" in sides[1] else "held-out"
        return {
            "target": self.target,
            **{key: self.revision.counts[key] for key in ("rows_added", "rows_corrected", "rows_dropped")},
            "findings": read_json(new.stage("prepare") / SUMMARY_FILE)["findings"],
            "new_leaves": [show(leaf) for leaf in self.new_leaves],
            "moved": {show(leaf): show(end) for leaf, end in changed if ends[end] == 1},
            "merged": {show(leaf): show(end) for leaf, end in changed if ends[end] > 1},
            "split": [show(leaf) for leaf, end in self.moved.items() if leaf in split or (end and end in inner)],
            "retired": [show(leaf) for leaf, end in left.items() if not end or end not in self.tree.spans],
            "side": side,
            **{
                when: {key: own[side][key] for key in ("rows", "accuracy", "macro_f1")}
                for when, own in zip(("before", "after"), sides, strict=True)
            },
            "paired": paired,
        }
