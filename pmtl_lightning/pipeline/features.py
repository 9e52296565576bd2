"""Features of the prepared rows: computed once, shared among the ranks, and cached by encoder and row content."""

import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from pmtl_lightning.catalog.pixels import squares_of
from pmtl_lightning.catalog.text import as_sentence, text_key
from pmtl_lightning.networks.image_encoders import PooledEncoder
from pmtl_lightning.networks.text_encoders import SentenceEncoder
from pmtl_lightning.pipeline.context import Context
from pmtl_lightning.pipeline.shards import Features, write_shard
from pmtl_lightning.progress import Progress
from pmtl_lightning.threads import chunks
from pmtl_lightning.training.ranks import precision

TEXTS_AT_ONCE = 1024
PHOTOS_AT_ONCE = 128
SHARD_ROWS = 65_536


def features_of(context: Context, encoder: PooledEncoder | SentenceEncoder, wanted: Sequence[int]) -> Features:
    """Every rank calls this. What an interrupted run had computed is kept."""
    rows, ranks = context.prepared.rows, context.ranks
    keys = np.array(
        [row.photo if isinstance(encoder, PooledEncoder) else text_key(row.title, row.details) for row in rows],
        np.uint64,
    )
    folder = context.cache_entry(encoder.cache_name)

    def missing() -> list[int]:
        present = Features([folder], keys, encoder.width).present(wanted).tolist()
        last = {keys[row]: row for row, cached in zip(wanted, present, strict=True) if keys[row] and not cached}
        context.job.cache.make_room(len(last) * (8 + 4 * encoder.width), f"The features of {context.step.name}")
        return sorted(last.values())

    # A feature's last bits depend on its batch. Ranks take whole blocks and shards end with one, so a row meets the
    # same batch after an interruption, and on any number of ranks.
    uncached, block = ranks.on_first(missing), PHOTOS_AT_ONCE if isinstance(encoder, PooledEncoder) else TEXTS_AT_ONCE
    own = [row for start in ranks.share(range(0, len(uncached), block)) for row in uncached[start : start + block]]
    machine = context.job.config.machine
    mixed = encoder.in_bf16() if own and precision(machine, ranks.device) == "bf16-mixed" else nullcontext()
    done, saved, held = 0, time.monotonic(), []
    with mixed, Progress(f"{context.step.name}, features", len(own)) as progress:
        for features in _embedded(context, encoder.eval(), own):
            held.append(features)
            progress.advance(len(features))
            count = sum(map(len, held))
            if done + count == len(own) or count >= SHARD_ROWS or time.monotonic() - saved > machine.checkpoint_seconds:
                write_shard(folder, keys[own[done : done + count]], torch.cat(held).numpy())
                done, saved, held = done + count, time.monotonic(), []
    ranks.gather([])  # wait for the other ranks' shards
    if uncached:
        context.tracker.log({"features/rows_per_second": len(uncached) / (time.monotonic() - progress.started)})
    found = Features([folder], keys, encoder.width)
    if not found.present(uncached).all():
        raise OSError(f"Features that another rank wrote are not in {folder}. Run the command again.")
    return found


def _embedded(context: Context, encoder: PooledEncoder | SentenceEncoder, places: Sequence[int]) -> Iterator[Tensor]:
    rows = [context.prepared.rows[place] for place in places]
    if isinstance(encoder, SentenceEncoder):
        for start in range(0, len(rows), TEXTS_AT_ONCE):
            yield encoder.embed([as_sentence(row.title, row.details) for row in rows[start : start + TEXTS_AT_ONCE]])
    else:
        photos = squares_of(context.job.origins, rows, encoder.size, context.job.cache.pixel_entries())
        for squares in chunks(photos, PHOTOS_AT_ONCE):
            yield encoder.embed(torch.from_numpy(np.stack(squares)))
