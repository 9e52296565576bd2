"""A choice stage: keep the fusion that does best on the fusion-dev rows, which none of them was fit on."""

from functools import partial
from typing import Any, cast

from pmtl_lightning.catalog import splits
from pmtl_lightning.config import Choice
from pmtl_lightning.files import read_json
from pmtl_lightning.pipeline.context import Context
from pmtl_lightning.pipeline.fusion import CANDIDATES_FILE, adopt
from pmtl_lightning.pipeline.run_folder import Record
from pmtl_lightning.pipeline.scores import assess
from pmtl_lightning.pipeline.unseen import UNSEEN_FILE, Unseen
from pmtl_lightning.progress import say

REPORTED = ("rows", "leaf_accuracy", "macro_f1")


def build(context: Context) -> Record:
    return context.solve(_choose)


def _choose(context: Context) -> Record:
    run, metric = context.job.folder, cast(Choice, context.step.settings).metric
    fusion = run.stage(context.step.inputs[0])
    candidates = read_json(fusion / CANDIDATES_FILE)
    files = {member: run.stage(member) / UNSEEN_FILE for own in candidates.values() for member in own["members"]}
    files |= {name: fusion / f"{name}.{UNSEEN_FILE}" for name in candidates}

    def compare(side: str) -> dict[str, dict[str, Any]]:
        rows, leaves = context.prepared.on([side]), len(context.taxonomy.leaves)
        return {
            name: assess(context, rows, partial(Unseen.load(file).scores, leaves=leaves))
            for name, file in files.items()
        }

    results = {splits.FUSION_DEV: compare(splits.FUSION_DEV)}
    chosen = max(candidates, key=lambda name: results[splits.FUSION_DEV][name][metric] or 0)  # the first, on a tie
    say(f"{context.step.name}: chose {chosen}")
    if context.prepared.on([splits.TEST]):
        results[splits.TEST] = compare(splits.TEST)
    comparison = [
        {"model": name, "chosen": name == chosen, "side": side, **{key: metrics[key] for key in REPORTED}}
        for side, models in results.items()
        for name, metrics in models.items()
    ]
    return {**adopt(context, fusion, chosen, candidates[chosen]), "comparison": comparison}
