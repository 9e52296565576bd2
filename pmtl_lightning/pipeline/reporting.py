"""A run's report, from the scores that its target stored."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from pmtl_lightning.catalog import splits
from pmtl_lightning.catalog.images import THUMBNAIL_SIZE, as_jpeg
from pmtl_lightning.catalog.origins import Origin
from pmtl_lightning.catalog.pixels import decoded_photos
from pmtl_lightning.catalog.prepared import Prepared
from pmtl_lightning.catalog.row import Row
from pmtl_lightning.errors import InputError
from pmtl_lightning.evaluation.cases import Case, figures_of
from pmtl_lightning.evaluation.metrics import judge
from pmtl_lightning.evaluation.report import Example, History, Report
from pmtl_lightning.files import read_json
from pmtl_lightning.model.batch import BATCH_ROWS
from pmtl_lightning.model.calibration import Calibration, offer
from pmtl_lightning.model.folder import CALIBRATION_FILE
from pmtl_lightning.model.manifest import Manifest
from pmtl_lightning.pipeline.prepare import SUMMARY_FILE
from pmtl_lightning.pipeline.run_folder import METRICS_FILE, RunFolder
from pmtl_lightning.pipeline.unseen import UNSEEN_FILE, Unseen
from pmtl_lightning.threads import chunks


def history_of(model: Path) -> History:
    """Of the stage and its ancestors, as far as its run folder still has those that it was built on."""
    run, history = RunFolder(model.parent), History()

    def visit(name: str, output: str | None = None) -> None:
        record, folder = run.finished(name), run.stage(name)
        if not record or output not in (None, record["output"]) or name in (own[0] for own in history.stages):
            return
        for parent, theirs in record["inputs"].items():
            visit(parent, theirs)
        if (folder / SUMMARY_FILE).exists():
            history.findings = read_json(folder / SUMMARY_FILE)["findings"]
        if (folder / METRICS_FILE).exists():
            history.stages.append(
                (name, record["seconds"], read_json(folder / METRICS_FILE)["held-out"]["leaf_accuracy"])
            )
        for steps in sorted(folder.glob("*.steps.json")):
            part = steps.name.removesuffix(".steps.json")
            history.curves[name if part == "training" else part] = read_json(folder / f"{part}.json")

    visit(model.name)
    return history


def cases_of(folder: Path, rows: Sequence[Row], places: Sequence[int]) -> list[Case]:
    """The stage's unseen scores for some of the prepared rows, judged."""
    manifest = Manifest.load(folder)
    taxonomy, reads = manifest.taxonomy, manifest.reads
    unseen, calibration = Unseen.load(folder / UNSEEN_FILE), Calibration.load(folder / CALIBRATION_FILE)
    cases: list[Case] = []
    for some in chunks(places, BATCH_ROWS):
        own = [rows[place] for place in some]
        outcomes = judge(unseen.scores(some, len(taxonomy.leaves)), [row.label for row in own], taxonomy)
        offers = [offer(*row.offered(reads)) for row in own]
        root = torch.tensor([taxonomy.spans[()]] * len(some))
        along = calibration.believe(unseen.top(some), offers, root, taxonomy).along.tolist()
        cases += map(Case, some, (row.id for row in own), outcomes, along, offers, strict=True)
    return cases


def _examples(origins: Sequence[Origin], rows: Sequence[Row], places: Collection[int]) -> dict[int, Example]:
    pictured = [place for place in sorted(places) if rows[place].photo]
    photos: dict[int, bytes] = {}
    with suppress(InputError):  # after an `update`, the first table may be long gone. Titles will do then
        squares = decoded_photos(origins, [rows[place] for place in pictured], THUMBNAIL_SIZE)
        photos.update(zip(pictured, map(as_jpeg, squares), strict=True))
    return {
        place: Example(rows[place].id, rows[place].title or rows[place].details, photos.get(place, b""))
        for place in places
    }


def report_of(run: RunFolder, target: str, origins: Sequence[Origin]) -> Report:
    folder, prepared = run.stage(target), Prepared.load(run.stage("prepare"))
    tested = prepared.on([splits.TEST])
    unspent = {prepared.rows[row].side for row in Unseen.load(folder / UNSEEN_FILE).rows.tolist()}
    places = tested or prepared.on(unspent.intersection(splits.HELD_OUT))
    manifest, calibration = Manifest.load(folder), Calibration.load(folder / CALIBRATION_FILE)
    cases = cases_of(folder, prepared.rows, places)
    return Report(
        f"{run.path.resolve().name} / {target}",
        "test" if tested else "held-out",
        manifest,
        calibration,
        cases,
        figures_of(cases, manifest, calibration),
        lambda wanted: _examples(origins, prepared.rows, wanted),
        history_of(folder),
    )
