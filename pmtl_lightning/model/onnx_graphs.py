"""A model's neural networks as ONNX graphs, each checked in ONNX Runtime, with a description of their inputs."""

import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pmtl_lightning.config import TOP_LEAVES
from pmtl_lightning.errors import InputError, first_line
from pmtl_lightning.files import write_json
from pmtl_lightning.model.beliefs import calibrated
from pmtl_lightning.model.calibration import offer
from pmtl_lightning.model.chain import ChainScorer
from pmtl_lightning.model.extractor import NAME, ExtractorScorer
from pmtl_lightning.model.folder import MEMBERS
from pmtl_lightning.model.fusion import FeatureFusionScorer, ensemble
from pmtl_lightning.model.head import HeadScorer
from pmtl_lightning.model.model import Model
from pmtl_lightning.model.scorer import Scorer, familiar
from pmtl_lightning.networks.image_encoders import PooledEncoder, as_images
from pmtl_lightning.networks.text_encoders import PADDING, WORD, SentenceEncoder
from pmtl_lightning.progress import say
from pmtl_lightning.taxonomy import show

Source = ChainScorer | ExtractorScorer
Neural = Source | HeadScorer | FeatureFusionScorer

DESCRIPTION_FILE = "graphs.json"
TOLERANCE = 0.001
CONFIDENCE = "float32 [rows]: as `predict` gives. Any text is calibrated as a title with a description would be"
TEXTS = ("a cotton shirt with short sleeves, in white", "green tea", "kettle 1.5 l")


def _encoder(source: Source) -> PooledEncoder | SentenceEncoder:
    return source.chain.encoder if isinstance(source, ChainScorer) else source.network.encoder


class _Graph(nn.Module):
    """Takes pixels or tokens for each of `sources`. With a `model`, it also gives its best leaf and confidence."""

    def __init__(self, scorer: Neural, model: Model | None) -> None:
        super().__init__()
        self.model, self.reads = model, scorer.reads
        self.sources: list[Source] = [scorer] if isinstance(scorer, Source) else [*scorer.extractors]
        self.networks = nn.ModuleList(
            own.chain if isinstance(own, ChainScorer) else own.network for own in self.sources
        )
        self.familiarities = nn.ModuleList(own.familiarity for own in self.sources)
        self.heads = nn.ModuleList(
            [head] if (head := getattr(scorer, "head", None)) else getattr(scorer, "networks", [])
        )

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        features = []
        for source, given in zip(self.sources, inputs, strict=True):
            if isinstance(source, ChainScorer):
                log_probs, _, own = source.chain(as_images(given))
            else:
                own = source.network.encoder(as_images(given) if "image" in source.reads else given)
                log_probs = source.network.head(own).log_softmax(1)
            features.append(own)
        if self.heads:
            log_probs = ensemble(list(self.heads), torch.cat(features, 1))
        if not self.model:
            return (log_probs,)
        if remapping := self.model.manifest.remapping:
            log_probs = remapping(log_probs)
        curve = torch.tensor(
            [self.model.calibration.of(offer("image" in self.reads, *["text" in self.reads] * 2)).curve]
        )
        best, leaves = log_probs.topk(min(TOP_LEAVES, log_probs.shape[1]))
        chances = calibrated(leaves, best, torch.tensor([self.model.taxonomy.spans[()]]), curve)[0]
        weights = [judge(own) for judge, own in zip(self.familiarities, features, strict=True)]
        return log_probs, leaves[:, 0], chances[:, 0] * familiar(self.sources, weights)

    def sample(self, rows: int) -> tuple[Tensor, ...]:
        draws = torch.Generator().manual_seed(rows)
        return tuple(
            torch.randint(256, (rows, own.size, own.size, 3), generator=draws, dtype=torch.uint8)
            if isinstance(own, PooledEncoder)
            else own.tokenize(TEXTS[-rows:])
            for own in map(_encoder, self.sources)
        )


def write_graphs(model: Model, folder: Path) -> list[str]:
    """A neural model is one graph. Of a fusion of scores, each neural member is one. Returns the files' names."""
    whole = isinstance(model.scorer, Neural)
    scorers = {"model": model.scorer} if whole else model.members
    graphs = {
        f"{name}.onnx": _Graph(own, model if whole else None).eval()
        for name, own in scorers.items()
        if isinstance(own, Neural)
    }
    if not graphs:
        raise InputError("This model is linear in n-grams, and has no neural network for ONNX. Leave out --onnx.")
    folder.mkdir()
    described = {name: _write(graph, model, folder / name) for name, graph in graphs.items()}
    write_json(
        folder / DESCRIPTION_FILE,
        {"graphs": described, "leaves": list(map(show, (model.taxonomy if whole else model.manifest.trained).leaves))},
    )
    return list(graphs)


def _member_name(model: Model, scorer: Scorer) -> str:
    return next(name for name, own in model.members.items() if own is scorer)


def _write(graph: _Graph, model: Model, path: Path) -> dict[str, Any]:
    import onnxruntime
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    say(f"Writing {path.name}")
    kinds = ["pixels" if "image" in own.reads else "tokens" for own in graph.sources]
    names = [kind if kinds.count(kind) == 1 else f"{kind}_{place}" for place, kind in enumerate(kinds)]
    outputs = {"log_probs": "float32 [rows, leaves]: the model's scores, before calibration"}
    if graph.model:
        outputs |= {"leaf": "int64 [rows]: an index into `leaves`", "confidence": CONFIDENCE}
    free = torch.export.Dim.DYNAMIC
    shapes = tuple({0: free} if kind == "pixels" else {0: free, 1: free} for kind in kinds)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            options: dict[str, Any] = {"input_names": names, "output_names": list(outputs), "verbose": False}
            program = torch.onnx.export(graph, graph.sample(2), dynamic_shapes=(shapes,), **options)
    except torch.onnx.OnnxExporterError as error:
        raise InputError(f"torch cannot write {path.name}: {first_line(error)} Leave out --onnx.") from error
    assert program
    ClearMetadataAndDocStringPass()(program.model)  # they hold stack traces, with this machine's paths
    program.save(path, external_data=False)
    session, gap = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]), 0.0
    for sample in map(graph.sample, (1, 3)):
        theirs = session.run(None, {name: own.numpy() for name, own in zip(names, sample, strict=True)})
        with torch.no_grad():
            ours = graph(*sample)
        gaps = [ours[0].exp() - torch.from_numpy(theirs[0]).exp()]
        gaps += [ours[2] - torch.from_numpy(theirs[2])] if graph.model else []
        gap = max(gap, *(float(own.abs().max().nan_to_num(1)) for own in gaps))
    if gap > TOLERANCE:
        raise InputError(
            f"In ONNX Runtime, {path.name} is off by {gap:.4f}, over the limit of {TOLERANCE}. Leave out --onnx."
        )
    inputs = {
        name: _preprocessing(own, _member_name(model, own)) for name, own in zip(names, graph.sources, strict=True)
    }
    return {"inputs": inputs, "outputs": outputs, "largest_difference_in_the_check": gap}


def _preprocessing(source: Source, member: str) -> dict[str, Any]:
    encoder = _encoder(source)
    if isinstance(encoder, PooledEncoder):
        steps = [
            "Turn the photo upright by its EXIF tag, put any transparency on white, and convert it to RGB.",
            "Resize it (Pillow's bicubic) so that its longer side is `size`, rounding the other.",
            "Centre it on a white square, with any odd pixel below or to the right. The graph normalises the values.",
            "A JPEG over four times `size` is first decoded at reduced scale, by Pillow's `draft` to twice `size`.",
        ]
        return {"type": "uint8", "shape": ["rows", encoder.size, encoder.size, 3], "size": encoder.size, "steps": steps}
    described: dict[str, Any] = {"type": "int64", "shape": ["rows", "length"], "max_tokens": encoder.max_tokens}
    if encoder.is_transformer:
        described["tokenizer"] = Path(MEMBERS * bool(member), member, NAME, "tokenizer.json").as_posix()
        step = "Encode it with the export's `tokenizer` file, with its special tokens, and truncated to `max_tokens`."
    else:
        described |= {"words": WORD.pattern, "buckets": encoder.buckets}
        step = "Case-fold it. The first `max_tokens` matches of `words` give their UTF-8's CRC-32, modulo `buckets`."
    steps = [
        "Drop HTML tags, decode entities, normalise to NFC with straight quotes and dashes, and collapse white space.",
        "Join the title and the description with a space. A description that opens with the title stands alone.",
        step,
        f"Pad the rows on the right with {PADDING}.",
    ]
    return described | {"steps": steps}
