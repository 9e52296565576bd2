"""A text or image stage: an encoder that is fine-tuned under a linear head, or frozen under a solved one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from pmtl_lightning.catalog.text import as_sentence
from pmtl_lightning.config import Extractor
from pmtl_lightning.model.extractor import ExtractorScorer
from pmtl_lightning.model.loader import Loader
from pmtl_lightning.model.manifest import Manifest
from pmtl_lightning.model.scorer import Scores
from pmtl_lightning.networks.extractor import ExtractorNetwork, PrototypeHead
from pmtl_lightning.networks.image_encoders import PooledEncoder
from pmtl_lightning.networks.text_encoders import SentenceEncoder
from pmtl_lightning.pipeline.context import Context
from pmtl_lightning.pipeline.features import features_of
from pmtl_lightning.pipeline.model_folder import store_model
from pmtl_lightning.pipeline.run_folder import Record
from pmtl_lightning.pipeline.scores import record_scores
from pmtl_lightning.pipeline.shards import Features, summed
from pmtl_lightning.pipeline.training import train
from pmtl_lightning.progress import say
from pmtl_lightning.training.batches import Schedule
from pmtl_lightning.training.familiarity import fit_familiarity
from pmtl_lightning.training.flat import ExtractorModule
from pmtl_lightning.training.folds import FULL, best_scale, unseen_scores
from pmtl_lightning.training.prototypes import fit_prototypes
from pmtl_lightning.training.warm import matched

BARE_TITLES = 256


def build(context: Context) -> Record:
    context.require(context.spans)
    torch.manual_seed(context.seed)
    settings = cast(Extractor, context.step.settings)
    tunes = settings.fine_tune and not context.job.updates
    network = _network(context, settings, tunes).to(context.ranks.device)
    encoder = network.encoder
    size = f"at {encoder.size} px" if isinstance(encoder, PooledEncoder) else f"on up to {encoder.max_tokens} tokens"
    say(f"{context.step.name}: {settings.encoder.name} {size}, {'fine-tuned' if tunes else 'frozen'}")

    def store(context: Context) -> Record:
        sample = features.read(context.familiar_sample)
        if isinstance(encoder, SentenceEncoder):  # a title that comes without its description is not strange
            rows = [context.prepared.rows[row] for row in context.familiar_sample]
            titles = [row.title for row in rows if row.title and row.details]
            sample = torch.cat([sample, encoder.eval().embed(titles[:: 1 + len(titles) // BARE_TITLES])])
        scorer = ExtractorScorer(network, fit_familiarity(sample, network.log_probs(sample).argmax(1)))
        unchanged = context.start.folder if context.start and not tunes else None
        return store_model(context, scorer.save(context.folder, unchanged), encoder.hub_repository)

    if tunes:
        _fine_tune(context, network)
        features = features_of(context, encoder, context.unspent)
        record_scores(context, lambda rows: Scores(network.log_probs(features.read(rows)), features.present(rows)))
        return context.ranks.on_first(lambda: store(context))
    features = features_of(context, encoder, sorted({*context.unspent, *context.spans}))

    def solve(alone: Context) -> Record:
        names = None
        if isinstance(encoder, SentenceEncoder):
            names = encoder.embed([", ".join(leaf).lower() for leaf in context.taxonomy.leaves])
        network.head = solved_head(alone, [features], names, settings.shrinkage).to(context.ranks.device)
        return store(alone)

    return context.solve(solve)


def _network(context: Context, settings: Extractor, tunes: bool) -> ExtractorNetwork:
    leaves = context.taxonomy.leaves
    if not context.start:
        return ExtractorNetwork(settings, len(leaves))
    manifest = Manifest.load(context.start.folder)
    loader = Loader(context.start.folder, manifest.trained, torch.device("cpu"))
    network = cast(ExtractorScorer, loader.load(manifest.scorer)).network
    if tunes:
        solved = isinstance(network.head, PrototypeHead)
        network.head = (
            network.new_head(len(leaves))
            if solved
            else matched(network.head, manifest.trained.leaves, leaves, manifest.renamed())
        )
    return network.train(tunes)


def _fine_tune(context: Context, network: ExtractorNetwork) -> None:
    encoder, prepared = network.encoder, context.prepared.rows
    rows, spans = np.array(list(context.spans)), torch.tensor(list(context.spans.values()))
    inputs: Callable[[Sequence[int]], dict[str, Tensor]]
    embed: Callable[[Sequence[int]], Tensor]
    if isinstance(encoder, PooledEncoder):
        pixels = context.pixels(encoder.size)
        inputs = lambda some: {"pixels": torch.from_numpy(pixels[list(some)])}  # noqa: E731
        embed = lambda some: encoder.embed(inputs(some)["pixels"])  # noqa: E731
    else:
        texts = [as_sentence(row.title, row.details) for row in prepared]
        inputs = lambda some: {"tokens": encoder.tokenize([texts[row] for row in some])}  # noqa: E731
        embed = lambda some: encoder.embed([texts[row] for row in some])  # noqa: E731
    train(
        context,
        ExtractorModule(network, context.schedule(Schedule.of(network.settings, context.seed, len(rows)))),
        lambda picks: {**inputs(rows[picks].tolist()), "spans": spans[picks]},
        lambda some: Scores(network.log_probs(embed(some)), context.readable(some)),
    )


def solved_head(context: Context, parts: Sequence[Features], names: Tensor | None, shrinkage: float) -> PrototypeHead:
    """On the sum of some cached features. This also reports its unseen scores."""

    read, blank = partial(summed, parts), PrototypeHead(parts[0].width, len(context.taxonomy.leaves))
    heads = fit_prototypes(read, context.targets, context.fits, blank, names, shrinkage)

    def raw(fit: int, rows: np.ndarray) -> Tensor:
        return heads[fit](read(rows))

    scale = best_scale(raw, context.targets, context.fits, set(context.unspent))
    for head in heads:
        head.prototypes *= scale
    record_scores(
        context, lambda rows: Scores(unseen_scores(raw, rows, context.fits).log_softmax(1), parts[0].present(rows))
    )
    return heads[FULL]
