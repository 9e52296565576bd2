"""A level stage after `update --add`: the earlier chain as it is, as the source of a solved head's features."""

from pmtl_lightning.config import Extractor
from pmtl_lightning.model.chain import SOLVED_FILE, load_levels, save, trained_on
from pmtl_lightning.model.manifest import Manifest
from pmtl_lightning.model.weights import save_weights
from pmtl_lightning.networks.chain import Chain
from pmtl_lightning.pipeline.context import Context
from pmtl_lightning.pipeline.extractor import solved_head
from pmtl_lightning.pipeline.features import features_of
from pmtl_lightning.pipeline.model_folder import store_model
from pmtl_lightning.pipeline.run_folder import Record
from pmtl_lightning.pipeline.shards import summed
from pmtl_lightning.taxonomy import Taxonomy
from pmtl_lightning.training.familiarity import fit_familiarity


def build(context: Context) -> Record:
    context.require(context.targets)
    assert context.start
    manifest = Manifest.load(source := context.start.folder)
    old = trained_on(manifest.scorer, manifest.trained)
    chain = Chain(load_levels(source, manifest.scorer, old)).to(context.ranks.device).eval()
    rows = sorted({*context.unspent, *context.spans})
    parts = [features_of(context, encoder, rows) for encoder in [*chain.ancestors(), chain.encoder]]
    head = solved_head(context, parts, None, Extractor.model_fields["shrinkage"].default)
    save_weights(head, context.folder / SOLVED_FILE)
    sample = summed(parts, context.familiar_sample)
    description = save(chain, fit_familiarity(sample, head(sample).argmax(1)), context.folder)
    return store_model(context, description | {"solved_over": Taxonomy(old.leaves).to_json()})
