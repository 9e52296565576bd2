"""Every setting, typed. `recipes.py` builds these from YAML."""

import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)


def _as_list(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


TOP_LEAVES = 32  # how many of a row's scores are stored, fused and calibrated
URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")

Url = Annotated[str, Field(pattern="^" + URL.pattern)]
Location = Annotated[Url | Path, Field(union_mode="left_to_right")]
Modality = Literal["text", "image"]
Side = Literal["train", "fusion-train", "fusion-dev"]
Method = Literal["scores", "highway", "lmf", "concat"]
T = TypeVar("T")
Listed = Annotated[list[T], BeforeValidator(_as_list)]
Positive = Annotated[float, Field(gt=0)]
Dropout = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Names = Listed[str]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)


class Columns(Settings):
    """Which of a table's columns holds what. `None` says that the table has no such column."""

    id: str | None = "id"
    title: str | None = "title"
    description: str | None = "description"
    text: Names = []
    image: Names = ["image"]
    category: Names = ["category"]
    group: str | None = "group"
    split: str | None = "split"
    separator: Annotated[str, Field(min_length=1)] | None = None
    labels_file: str | None = None


class Data(Settings):
    table: Location | None = None
    root: Url | None = None
    layout: Literal["fashion-mnist", "deepfashion"] | None = None
    generated: bool = False
    columns: Columns = Columns()
    taxonomy: Location | None = None
    test_share: Annotated[float, Field(ge=0, le=0.9)] = 0
    always_open_photos: bool = False
    max_failed_photos: Share = 0.05


class Addition(Data):
    """A table of `update --add`. It may lack columns, since a correction needs only an id and a category."""


class Machine(Settings):
    """How the work is done. None of this makes a stage stale."""

    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    devices: PositiveInt = 1
    precision: Literal["auto", "32-true", "bf16-mixed"] = "auto"
    checkpoint_seconds: NonNegativeFloat = 60
    cache: Path | None = None
    cache_gb: Positive = 200


class Wandb(Settings):
    mode: Literal["none", "offline", "online"] = "none"
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    tags: Names = []
    upload: Listed[Literal["titles", "photos", "weights"]] = []


class Encoder(Settings):
    name: str
    pretrained: bool = True
    weights: Path | None = None


class ImageEncoder(Encoder):
    name: str = "resnet18.tv_in1k"
    size: Annotated[int, Field(ge=16, le=1024)] | None = None


class TextEncoder(Encoder):
    name: str = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    max_tokens: Annotated[int, Field(ge=4, le=8192)] = 48
    buckets: PositiveInt = 1 << 16


class Augment(Settings):
    min_area: Annotated[float, Field(gt=0, le=1)] = 0.6
    flip: bool = False


class Stage(Settings):
    kind: ClassVar[str]
    reads: ClassVar[Modality | None] = None


class Prepare(Stage):
    kind = "prepare"


class Trained(Stage):
    """What every stage with a training loop has."""

    epochs: PositiveInt = 12
    steps: PositiveInt | None = None
    batch_size: Annotated[int, Field(ge=2)] = 32
    optimizer: Literal["adamw", "sgd", "adagrad"] = "adamw"
    lr: Positive = 2e-4
    head_lr: Positive = 3e-3
    weight_decay: NonNegativeFloat = 0.05
    warmup: Share = 0.1
    decay: Literal["cosine", "steps", "none"] = "cosine"
    label_smoothing: Share = 0.2
    dropout: Dropout = 0.2
    fit_on: Annotated[Listed[Side], Field(min_length=1)] | None = None
    shots: PositiveInt | None = None


class Level(Trained):
    kind = "level"
    reads = "image"

    encoder: ImageEncoder = ImageEncoder()
    augment: Augment = Augment()
    head_units: PositiveInt = 128
    head_activation: Literal["layer-norm", "relu"] = "layer-norm"
    ancestors: Literal["cached", "live"] = "cached"
    masking: Literal["exclude", "multiply", "none"] = "exclude"
    unmasked_weight: Share = 0.7
    flat_share: Share = 0.5
    mirror: bool = False
    inherit: bool = True
    backbones: Literal["one", "per-parent", "shared"] = "one"
    max_backbones: PositiveInt = 64
    support: PositiveInt = 6
    query: PositiveInt = 4
    ways: Annotated[int, Field(ge=2)] = 24

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.backbones == "per-parent" and self.flat_share:
            raise ValueError("`backbones: per-parent` needs `flat_share: 0`, since no network sees every class")
        if self.backbones == "shared" and not self.inherit:
            raise ValueError("`backbones: shared` needs `inherit: true`, since the heads have no other features")
        return self

    def at_the_top(self) -> Self:
        """Without what only a level with a parent uses, so that recipes which differ in that share their level 1."""
        unused = ["ancestors", "masking", "unmasked_weight", "flat_share", "inherit", "backbones", "max_backbones"]
        return self.model_copy(update={name: Level.model_fields[name].default for name in unused})


class Ngram(Stage):
    kind = "ngram"
    reads = "text"

    view: Literal["all", "words", "parents", "centroids", "names"] = "all"
    cost: Positive = 2
    rivals: PositiveInt = 32
    passes: PositiveInt = 6


class Extractor(Trained):
    """An encoder under a flat head. A frozen one gets a solved head, and has no use for the training settings."""

    encoder: ImageEncoder | TextEncoder
    fine_tune: bool = False
    shrinkage: Positive = 0.1


class Text(Extractor):
    kind = "text"
    reads = "text"

    encoder: TextEncoder = TextEncoder()


class Image(Extractor):
    kind = "image"
    reads = "image"

    encoder: ImageEncoder = ImageEncoder()
    augment: Augment = Augment()
    mixup: NonNegativeFloat = 0


class Head(Stage):
    """A small network on the frozen features of its inputs together."""

    kind = "head"

    inputs: Annotated[Names, Field(min_length=1)]
    units: PositiveInt = 512
    epochs: PositiveInt = 8
    fewest_steps: PositiveInt = 400


class Fusion(Trained):
    """The training settings are those of the neural methods."""

    kind = "fusion"

    inputs: Annotated[Names, Field(min_length=1)]
    methods: Annotated[Listed[Method], Field(min_length=1)] = ["scores"]
    seeds: PositiveInt = 1
    units: PositiveInt = 256
    rank: PositiveInt = 4
    shortcuts: Share = 0.001


class Choice(Stage):
    kind = "choice"

    inputs: Annotated[Names, Field(min_length=1, max_length=1)]
    metric: Literal["macro_f1", "leaf_accuracy"] = "leaf_accuracy"


STAGE_KINDS: dict[str, type[Stage]] = {
    stage.kind: stage for stage in (Prepare, Level, Ngram, Text, Image, Head, Fusion, Choice)
}


class Config(Settings):
    """One layer of settings, or all of them merged. `stages` and `every` are checked when stages are resolved."""

    recipe: str = "default"
    out: Path | None = None
    seed: NonNegativeInt = 0
    repeat: NonNegativeInt = 0
    profile: Literal["auto", "cpu", "cpu-large", "gpu"] = "auto"
    data: Data = Data()
    machine: Machine = Machine()
    wandb: Wandb = Wandb()
    outputs: Names = []
    stages: dict[str, dict[str, Any]] = {}
    every: dict[str, dict[str, Any]] = {}


class Ask(Settings):
    """What a prediction holds beside the best path."""

    min_precision: Annotated[float, Field(gt=0, lt=1)] | None = None
    top_k: Annotated[int, Field(ge=1, le=TOP_LEAVES)] = 1


class Serving(Settings):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    queue: PositiveInt = 1024


class Search(Settings):
    """The options of a search. With no `paths` or `method`, the index uses the best that it has."""

    k: Annotated[int, Field(ge=1, le=10_000)] = 10
    under: str | None = None
    paths: Literal["likeliest", "best", "none"] | None = None
    method: Literal["dual", "bridge"] | None = None
    neighbours: Annotated[int, Field(ge=1, le=1000)] = 3
    weighted: bool = True


class Profiles(Settings):
    """A recipe's layers for each kind of machine."""

    gpu: dict[str, Any] = {}
    cpu: dict[str, Any] = {}
    cpu_large: dict[str, Any] = Field(default={}, alias="cpu-large")


class RecipeHead(Settings):
    """The keys that only a recipe has."""

    extends: Names = []
    profiles: Profiles = Profiles()
