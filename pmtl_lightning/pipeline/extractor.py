"""A text or image stage: an encoder that is fine-tuned under a linear head, or frozen under a solved one."""

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from pmtl_lightning.catalog.text import as_sentence
from pmtl_lightning.config import Extractor
from pmtl_lightning.model.extractor import ExtractorScorer
from pmtl_lightning.model.scorer import Scores
from pmtl_lightning.networks.extractor import ExtractorNetwork, PrototypeHead
from pmtl_lightning.networks.image_encoders import PooledEncoder
from pmtl_lightning.networks.text_encoders import SentenceEncoder
from pmtl_lightning.pipeline.context import Context
from pmtl_lightning.pipeline.features import features_of
from pmtl_lightning.pipeline.run_folder import Record
from pmtl_lightning.pipeline.shards import Features
from pmtl_lightning.progress import say
from pmtl_lightning.training.batches import Schedule
from pmtl_lightning.training.familiarity import fit_familiarity
from pmtl_lightning.training.flat import ExtractorModule
from pmtl_lightning.training.folds import FULL, best_scale, unseen_scores
from pmtl_lightning.training.prototypes import fit_prototypes

BARE_TITLES = 256


def build(context: Context) -> Record:
    context.require(context.spans)
    settings = cast(Extractor, context.step.settings)
    torch.manual_seed(context.seed)
    network = ExtractorNetwork(settings, len(context.taxonomy.leaves)).to(context.ranks.device)
    encoder = network.encoder
    size = f"at {encoder.size} px" if isinstance(encoder, PooledEncoder) else f"on up to {encoder.max_tokens} tokens"
    say(f"{context.step.name}: {settings.encoder.name} {size}, {'fine-tuned' if settings.fine_tune else 'frozen'}")

    def store(context: Context) -> Record:
        sample = features.read(context.familiar_sample)
        if isinstance(encoder, SentenceEncoder):  # a title that comes without its description is not strange
            rows = [context.prepared.rows[row] for row in context.familiar_sample]
            titles = [row.title for row in rows if row.title and row.details]
            sample = torch.cat([sample, encoder.eval().embed(titles[:: 1 + len(titles) // BARE_TITLES])])
        scorer = ExtractorScorer(network, fit_familiarity(sample, network.log_probs(sample).argmax(1)))
        return context.store(scorer.save(context.folder), encoder.hub_repository)

    if settings.fine_tune:
        _fine_tune(context, network)
    features = features_of(context, encoder, context.unspent)
    if settings.fine_tune:
        context.report(lambda rows: Scores(network.log_probs(features.read(rows)), features.present(rows)))
        return context.ranks.on_first(lambda: store(context))

    def solve(alone: Context) -> Record:
        _solve_head(alone, network, features)
        return store(alone)

    return context.solve(solve)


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
    context.train(
        ExtractorModule(network, Schedule.of(network.settings, context.seed, len(rows))),
        lambda picks: {**inputs(rows[picks].tolist()), "spans": spans[picks]},
        lambda some: Scores(network.log_probs(embed(some)), context.readable(some)),
    )


def _solve_head(context: Context, network: ExtractorNetwork, features: Features) -> None:
    names = None
    if isinstance(network.encoder, SentenceEncoder):
        names = network.encoder.embed([", ".join(leaf).lower() for leaf in context.taxonomy.leaves])
    blank = cast(PrototypeHead, network.head)
    heads = fit_prototypes(features.read, context.targets, context.fits, blank, names, network.settings.shrinkage)

    def raw(fit: int, rows: np.ndarray) -> Tensor:
        return heads[fit](features.read(rows))

    scale = best_scale(raw, context.targets, context.fits)
    for head in heads:
        head.prototypes *= scale
    context.report(lambda rows: Scores(unseen_scores(raw, rows, context.fits).log_softmax(1), features.present(rows)))
    network.head = heads[FULL].to(context.ranks.device)
