"""The last step of a stage: the files that make its weights a model."""

from collections import Counter
from typing import Any
from urllib.parse import urlsplit

from pmtl_lightning.catalog.seen import digests_of, load_seen, save_seen
from pmtl_lightning.files import digest, digest_files
from pmtl_lightning.graph import is_quick
from pmtl_lightning.model.folder import MEMBERS
from pmtl_lightning.model.manifest import Manifest
from pmtl_lightning.model.remapping import Remapping
from pmtl_lightning.pipeline.context import Context
from pmtl_lightning.pipeline.pretrained import cached_weights
from pmtl_lightning.pipeline.run_folder import Record


def store_model(
    context: Context, description: dict[str, Any], hub_repository: str | None = None, remapping: Remapping | None = None
) -> Record:
    """Make the folder, which holds the weights already, a model. Returns what goes into the stage's marker."""
    titles = any(row.title for row in context.prepared.rows)
    data, taught = context.job.data, Counter(context.targets.values())
    sizes = [taught[leaf] for leaf in range(len(context.taxonomy.leaves))]
    for parent in context.step.inputs if not context.step.depth else ():  # a fusion knows what its members learnt
        theirs = Manifest.load(context.job.folder.stage(parent)).sizes
        sizes = list(map(max, sizes, theirs, strict=False))
    # A model travels, and a password must not.
    root = None if "@" in urlsplit(data.root or "").netloc else data.root
    Manifest(context.taxonomy, data.columns, description, titles, root, sizes, remapping).save(context.folder)
    seen = digests_of([context.prepared.rows[row] for row in context.spans], context.step.reads)
    teachers = [context.job.folder.stage(name) for name in context.step.inputs]
    if context.start and (remapping or not is_quick(context.step.settings)):
        teachers.append(context.start.folder)
    save_seen(context.folder, seen.union(*map(load_seen, teachers)))
    # The unseen scores are among these files, and the inputs' outputs stand for the members' copies.
    weights = sorted(
        path for path in context.folder.rglob("*.safetensors") if MEMBERS not in path.relative_to(context.folder).parts
    )
    inputs = [(context.job.folder.finished(name) or {})["output"] for name in context.step.parents]
    output = digest([digest_files(*weights), description, inputs])
    pretrained = context.start.pretrained if context.start else cached_weights(filter(None, [hub_repository]))
    return {"output": output, "pretrained": pretrained}
