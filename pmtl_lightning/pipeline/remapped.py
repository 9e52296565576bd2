"""A stage under a changed tree: the earlier one's weights, with its scores renamed, merged and calibrated again."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from pmtl_lightning.catalog.prepared import Prepared
from pmtl_lightning.catalog.seen import SEEN_FILE
from pmtl_lightning.files import copy_files, link_or_copy, read_json
from pmtl_lightning.model.folder import CALIBRATION_FILE, MODEL_FILE, model_files
from pmtl_lightning.model.manifest import Manifest
from pmtl_lightning.model.remapping import Remapping
from pmtl_lightning.model.scorer import Scores
from pmtl_lightning.pipeline.context import Context
from pmtl_lightning.pipeline.model_folder import store_model
from pmtl_lightning.pipeline.prepare import TARGETS_FILE
from pmtl_lightning.pipeline.run_folder import Record
from pmtl_lightning.pipeline.scores import record_alone, record_scores
from pmtl_lightning.pipeline.unseen import UNSEEN_FILE, Unseen, unseen_alone


def build(context: Context) -> Record:
    assert context.start
    source, name = context.start.folder, context.step.name
    manifest = Manifest.load(source)
    remapping = Remapping(manifest.taxonomy, read_json(context.job.folder.stage("prepare") / TARGETS_FILE)[name])
    place_of = {row.number: place for place, row in enumerate(Prepared.load(source.parent / "prepare").rows)}
    before = [place_of[row.number] for row in context.prepared.rows]

    def score(unseen: Unseen, rows: Sequence[int]) -> Scores:
        log_probs, scored = unseen.scores([before[row] for row in rows], len(remapping.targets))
        return Scores(remapping(log_probs), scored)

    def stored(path: Path) -> tuple[partial[Scores], list[int]]:
        unseen = Unseen.load(path)
        had = {*unseen.rows.tolist(), *(before[row] for row in context.unspent if path.name == UNSEEN_FILE)}
        return partial(score, unseen), [row for row, place in enumerate(before) if place in had]

    for modality in context.step.reads:
        if (source / unseen_alone(modality)).exists():
            record_alone(context, modality, *stored(source / unseen_alone(modality)), "")
    record_scores(context, *stored(source / UNSEEN_FILE), reads=manifest.reads)
    weights = [file for file in model_files(source) if str(file) not in (MODEL_FILE, CALIBRATION_FILE, SEEN_FILE)]
    copy_files(source, weights, context.folder, link_or_copy)
    return store_model(
        context, manifest.scorer, remapping=manifest.remapping.then(remapping) if manifest.remapping else remapping
    )
