"""Finished stages as parts of a later one's model."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from pmtl_lightning.catalog.seen import SEEN_FILE
from pmtl_lightning.files import link_or_copy
from pmtl_lightning.model.extractor import ExtractorScorer
from pmtl_lightning.model.folder import MEMBERS
from pmtl_lightning.model.loader import Loader
from pmtl_lightning.model.manifest import Manifest
from pmtl_lightning.networks.image_encoders import PooledEncoder
from pmtl_lightning.networks.text_encoders import SentenceEncoder
from pmtl_lightning.pipeline.context import Context
from pmtl_lightning.pipeline.model_folder import store_model
from pmtl_lightning.pipeline.run_folder import Record
from pmtl_lightning.pipeline.unseen import UNSEEN_FILE


def described_inputs(context: Context) -> dict[str, Any]:
    return {name: Manifest.load(context.job.folder.stage(name)).scorer for name in context.step.inputs}


def encoders_of(context: Context, extractors: dict[str, Any]) -> Iterator[PooledEncoder | SentenceEncoder]:
    for name, description in extractors.items():
        loader = Loader(context.job.folder.stage(name), context.taxonomy, context.ranks.device)
        yield cast(ExtractorScorer, loader.load(description)).network.encoder


def store_with_members(context: Context, description: dict[str, Any]) -> Record:
    run = context.job.folder

    def not_weights(folder: str, names: list[str]) -> list[str]:
        records = [name for name in names if name in (UNSEEN_FILE, SEEN_FILE, MEMBERS) or name.endswith(".json")]
        return records if Path(folder).parent == run.path else []

    for name in set(_all_members(description)):
        shutil.copytree(
            run.stage(name), context.folder / MEMBERS / name, ignore=not_weights, copy_function=link_or_copy
        )
    return store_model(context, description)


def _all_members(description: dict[str, Any]) -> Iterator[str]:
    for name, own in description.get("members", {}).items():
        yield name
        yield from _all_members(own)
