"""`compare`: several recipes on one split, over several seeds, in one table."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pmtl_lightning.catalog.output import write_table
from pmtl_lightning.catalog.splits import TRAIN
from pmtl_lightning.errors import InputError
from pmtl_lightning.files import digest
from pmtl_lightning.pipeline.building import refuse_stale
from pmtl_lightning.pipeline.job import Job
from pmtl_lightning.pipeline.launch import on_ranks
from pmtl_lightning.pipeline.plan import Planner
from pmtl_lightning.pipeline.run import RunResult, run_on
from pmtl_lightning.pipeline.run_folder import RunFolder
from pmtl_lightning.progress import say
from pmtl_lightning.training.tracking import tracked_run

if TYPE_CHECKING:
    from pmtl_lightning.training.ranks import Ranks

Runs = Mapping[tuple[str, int], Job]

TEST_SHARE = 0.2
TABLE_FILE = "comparison.csv"
RUNS_FILE = "runs.csv"


@dataclass(frozen=True)
class Comparison:
    """`lines` has one line for each recipe: the mean of each figure, and its standard deviation under `NAME_sd`."""

    folder: Path
    side: str
    rows: int
    lines: list[dict[str, Any]]

    @property
    def table(self) -> Path:
        return self.folder / TABLE_FILE


def compare(recipes: Sequence[str], seeds: int, stage: str | None, options: Mapping[str, Any]) -> Comparison:
    if seeds < 1 or not recipes:
        raise InputError("A comparison needs at least one recipe and one seed.")
    jobs = {_label(recipe): _job(recipe, stage, options) for recipe in recipes}
    if len(jobs) < len(recipes):
        raise InputError("Two of the recipes have one name. Name each once, or rename one of the files.")
    first = next(iter(jobs.values()))
    folder = first.config.out or Path("runs", "compare")
    shared = {
        # A recipe that opened no photo would miss the duplicates that photos reveal, and get another split.
        "data": {"always_open_photos": any(job.data.columns.image for job in jobs.values())},
        "machine": {"cache": first.config.machine.cache or folder.resolve() / "cache"},
        "wandb": {"group": first.config.wandb.group or folder.resolve().name},
    }
    runs = {
        (name, seed): job.under({**shared, "repeat": seed, "out": folder / name / f"seed-{seed}"})
        for seed in range(seeds)
        for name, job in jobs.items()
    }
    return on_ranks(first.config.machine, partial(_compare, runs, folder))


def _label(recipe: str) -> str:
    return "+".join(Path(part).stem for part in recipe.split("+"))


def _job(recipe: str, stage: str | None, options: Mapping[str, Any]) -> Job:
    """In `RECIPE+CONFIG`, the config is for that recipe alone, and the command's own configs win over it."""
    name, *own = [recipe] if Path(recipe).is_file() else recipe.split("+")
    configs = options.get("configs", ())
    configs = [*own, *([configs] if isinstance(configs, str | Path) else configs)]
    return Job.of(stage, **{**options, "recipe": name, "configs": configs})


def _compare(runs: Runs, folder: Path, ranks: Ranks) -> Comparison:
    runs = ranks.on_first(lambda: _checked(runs))
    results: dict[tuple[str, int], RunResult] = {}
    for (name, seed), job in runs.items():
        say(f"{name}, seed {seed} ({len(results) + 1} of {len(runs)})")
        earlier = [RunFolder(result.folder) for result in results.values()]
        results[name, seed] = run_on(replace(job, lenders=(*job.lenders, *earlier)), ranks)
    return ranks.on_first(lambda: _tabulate(results, folder, next(iter(runs.values()))))


def _checked(runs: Runs) -> Runs:
    """Before any training, so that the last recipe cannot be refused after hours."""
    by_data: dict[str, Planner] = {}
    planners = {}
    for key, job in runs.items():
        data = digest([job.data.model_dump(mode="json"), job.config.seed])
        planners[key] = by_data[data] = Planner(job, thorough=True, like=by_data.get(data))
    (first, _), catalog = next((key, planner.catalog) for key, planner in planners.items())
    for name in (name for (name, _), planner in planners.items() if planner.catalog["split"] != catalog["split"]):
        raise InputError(
            f"{name} has other columns or another seed than {first}, and so other rows or another split. "
            "Set those for all of them, as in --set data.columns.description=null."
        )
    # A recipe that learns from some of the held-out rows would be measured on other rows than the rest.
    if not catalog["has_test_rows"] and any(set(own.steps[-1].spent) - {TRAIN} for own in planners.values()):
        if any(job.data.test_share for job in runs.values()):
            raise InputError("These recipes learn from the held-out rows. Mark some rows as `test` to compare them on.")
        return _checked({key: job.under({"data": {"test_share": TEST_SHARE}}) for key, job in runs.items()})
    for planner in planners.values():
        refuse_stale(planner.job, planner.plan())
    return runs


def _figures(result: RunResult, side: str) -> dict[str, float | None]:
    metrics, marker = result.metrics[result.target][side], RunFolder(result.folder).finished(result.target) or {}
    weights = (file for file in result.model.rglob("*.safetensors") if not file.name.endswith("seen.safetensors"))
    return {
        **{f"level{level}": share for level, share in enumerate(metrics["accuracy"], 1)},
        **{f"level{level}_given_parent": share for level, share in enumerate(metrics["accuracy_given_parent"], 1)},
        **{key: metrics[key] for key in ("leaf_accuracy", "macro_f1")},
        # Any model but a chain scores whole paths, and has no raw output that could leave the tree.
        "impossible_raw_paths": marker.get("impossible_raw_paths", {side: 0.0}).get(side),
        "seconds": sum(seconds for stage, seconds in result.seconds.items() if stage != "prepare"),
        "megabytes": sum(file.stat().st_size for file in weights) / 1e6,
    }


def _tabulate(results: Mapping[tuple[str, int], RunResult], folder: Path, job: Job) -> Comparison:
    for result in (result for result in results.values() if not result.metrics):
        raise InputError(f"{result.target} is no model, so there is nothing to compare.")
    sides = next(result.metrics[result.target] for result in results.values())
    side = "test" if "test" in sides else "held-out"
    each = [{"recipe": name, "seed": seed, **_figures(result, side)} for (name, seed), result in results.items()]
    figures = list(dict.fromkeys(key for run in each for key in run if key not in ("recipe", "seed")))
    lines = []
    for name in dict.fromkeys(run["recipe"] for run in each):
        own = [run for run in each if run["recipe"] == name]
        line: dict[str, Any] = {"recipe": name, "seeds": len(own)}
        for key in figures:
            values: list[Any] = [run[key] for run in own if run.get(key) is not None]
            line[key] = statistics.fmean(values) if values else None
            line[f"{key}_sd"] = statistics.stdev(values) if len(values) > 1 else None
        lines.append(line)
    for file, table, keys in ((TABLE_FILE, lines, list(lines[0])), (RUNS_FILE, each, ["recipe", "seed", *figures])):
        write_table(folder / file, dict.fromkeys(keys, str), ([line.get(key) for key in keys] for line in table))
    settings = job.config.wandb
    with tracked_run(settings, folder, name="compare", job_type="compare", group=settings.group) as tracker:
        tracker.table("comparison", lines)
    return Comparison(folder, side, sides[side]["rows"], lines)
