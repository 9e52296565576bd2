"""The `prepare` stage: store the surveyed catalog, and list its dirt."""

from pathlib import Path

from pmtl_lightning.catalog.findings import KINDS
from pmtl_lightning.catalog.layouts import open_data_set
from pmtl_lightning.catalog.output import write_table
from pmtl_lightning.catalog.survey import Survey
from pmtl_lightning.files import digest, write_json
from pmtl_lightning.pipeline.plan import Planner
from pmtl_lightning.pipeline.run_folder import Record
from pmtl_lightning.progress import say

SUMMARY_FILE = "catalog.json"
FINDINGS_FILE = "findings.csv"
GENERATED_FILE = "generated.parquet"
TARGETS_FILE = "targets.json"  # after `update --mapping`, where each stage's leaves have gone


def build(planner: Planner, folder: Path) -> Record:
    from pmtl_lightning.catalog.generated import generated_records
    from pmtl_lightning.catalog.prepared import Prepared

    found, data = planner.survey, planner.job.data
    Prepared(found.rows, found.taxonomy).save(folder)
    if not data.table:
        records = generated_records()
        columns = {name: type(value) for name, value in records[0].items()}
        write_table(folder / GENERATED_FILE, columns, (list(record.values()) for record in records))
    elif data.layout:
        open_data_set(data.layout, Path(data.table)).write_tables(folder)
    write_reports(planner, folder)
    marker: Record = {"output": digest([planner.catalog["digest"], planner.job.config.seed, data.columns.model_dump()])}
    if planner.earlier:
        say(f"prepare: {found.changed:,} of {len(found.rows):,} rows are new or changed since {planner.earlier.path}")
        source = (planner.earlier.finished("prepare") or {})["output"]
        marker["kept"] = {"from": source, "changed_share": found.changed / len(found.rows), "left": found.left}
    return marker


def write_reports(planner: Planner, folder: Path) -> None:
    """These can change while the stage stays done, as when a broken row is added."""
    write_findings(planner.survey, folder)
    planner.save_sources(folder)


def write_findings(found: Survey, folder: Path) -> None:
    write_json(folder / SUMMARY_FILE, found.summary())
    write_table(
        folder / FINDINGS_FILE,
        {"line": int, "id": str, "kind": str, "detail": str, "meaning": str},
        ((finding.line, finding.id, finding.kind, finding.detail, KINDS[finding.kind]) for finding in found.findings),
    )
