"""Every setting, typed. `recipes.py` builds these from YAML."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

Modality = Literal["text", "image"]
Share = Annotated[float, Field(ge=0, le=1)]
Names = Annotated[list[str], BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])]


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


class Data(Settings):
    table: Path | None = None
    generated: bool = False
    columns: Columns = Columns()
    taxonomy: Path | None = None
    max_failed_photos: Share = 0.05


class Machine(Settings):
    """How the work is done. None of this makes a stage stale."""

    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    devices: PositiveInt = 1
    precision: Literal["auto", "32-true", "bf16-mixed"] = "auto"
    checkpoint_seconds: NonNegativeFloat = 60


class ImageEncoder(Settings):
    name: str = "resnet18.tv_in1k"
    pretrained: bool = True
    weights: Path | None = None
    size: Annotated[int, Field(ge=16, le=1024)] | None = None


class Augment(Settings):
    min_area: Annotated[float, Field(gt=0, le=1)] = 0.6
    flip: bool = False


class Stage(Settings):
    kind: ClassVar[str]


class Prepare(Stage):
    kind = "prepare"


class Trained(Stage):
    """What every stage with a training loop has."""

    epochs: PositiveInt = 12
    batch_size: Annotated[int, Field(ge=2)] = 32
    lr: Annotated[float, Field(gt=0)] = 2e-4
    head_lr: Annotated[float, Field(gt=0)] = 3e-3
    weight_decay: NonNegativeFloat = 0.05
    warmup: Share = 0.1
    label_smoothing: Share = 0.2


class Level(Trained):
    kind = "level"

    encoder: ImageEncoder = ImageEncoder()
    augment: Augment = Augment()
    head_units: PositiveInt = 128
    head_activation: Literal["layer-norm", "relu"] = "layer-norm"
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.2
    ancestors: Literal["cached", "live"] = "cached"
    masking: Literal["exclude", "multiply", "none"] = "exclude"
    unmasked_weight: Share = 0.7
    flat_share: Share = 0.5


STAGE_KINDS: dict[str, type[Stage]] = {stage.kind: stage for stage in (Prepare, Level)}


class Config(Settings):
    """One layer of settings, or all of them merged. `stages` and `every` are checked when stages are resolved."""

    recipe: str = "default"
    out: Path | None = None
    seed: NonNegativeInt = 0
    profile: Literal["auto", "cpu", "gpu"] = "auto"
    data: Data = Data()
    machine: Machine = Machine()
    outputs: Names = []
    stages: dict[str, dict[str, Any]] = {}
    every: dict[str, dict[str, Any]] = {}
