"""Image backbones from timm, torchvision and Hugging Face, each with the preprocessing that belongs to its weights."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pmtl_lightning.config import ImageEncoder
from pmtl_lightning.errors import InputError, first_line, unknown_name
from pmtl_lightning.files import write_json
from pmtl_lightning.networks.encoder import Encoder, filled, hub_source, load_transformer, loading, without_tf32

TORCHVISION = "torchvision/"
CONV4_SIZE = 84
# A CPU is quickest on batches whose activations fit its cache, and a GPU on large ones.
PIXELS_AT_ONCE = {"cpu": 8 * 224**2, "cuda": 128 * 224**2}
STEADY_PIXELS = 40_000


@dataclass(frozen=True)
class _Backbone:
    network: nn.Module
    size: int
    mean: Any = (0.5, 0.5, 0.5)
    std: Any = (0.5, 0.5, 0.5)
    hub_repository: str | None = None


class PooledEncoder(Encoder):
    """Maps images with values from 0 to 1 to one vector each."""

    mean: Tensor
    std: Tensor

    def __init__(self, settings: ImageEncoder) -> None:
        name = settings.name
        build = _timm if "/" not in name.removeprefix("timm/") else _transformer
        build = _conv4 if name in ("conv4", "conv4-flat") else _torchvision if name.startswith(TORCHVISION) else build
        with loading(settings):
            backbone = build(settings)
        self.size, self.is_transformer = backbone.size, build is _transformer
        super().__init__(settings.model_copy(update={"size": self.size}), backbone.network, backbone.hub_repository)
        self.register_buffer("mean", torch.tensor(backbone.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(backbone.std).view(-1, 1, 1))
        resizable = "interpolate_pos_encoding" in inspect.signature(self.network.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizable else {}
        self.to(memory_format=torch.channels_last)
        try:
            with torch.no_grad():
                self.width = int(self.eval()(torch.zeros(1, 3, self.size, self.size)).shape[1])
        except (RuntimeError, AssertionError, ValueError) as error:
            raise InputError(f"{name} cannot take photos of size {self.size}: {first_line(error)}") from error
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        normalised = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        with without_tf32(images):
            output = self.network(normalised, **self.options)
        if self.is_transformer:
            pooled = output.get("pooler_output")
            output = output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)
        return output.float()

    def batches(self, pixels: Tensor) -> Iterator[Tensor]:
        """Decoded photos as images on this encoder's device, as many at a time as suit it."""
        count = max(1, PIXELS_AT_ONCE["cpu" if self.device.type == "cpu" else "cuda"] // self.size**2)
        return (as_images(part.to(self.device)) for part in pixels.split(count) if len(part))

    @torch.no_grad()
    def embed(self, pixels: Tensor) -> Tensor:
        """Features, on the CPU, of any number of decoded photos."""
        if self.steady:
            count = max(1, STEADY_PIXELS // self.size**2)
            parts = (self(as_images(filled(part, count)))[: len(part)] for part in pixels.split(count) if len(part))
        else:
            parts = (self(images).cpu() for images in self.batches(pixels))
        return torch.cat([torch.zeros(0, self.width), *parts])

    def save_preprocessing(self, folder: Path) -> None:
        described = {"image_mean": self.mean.flatten().tolist(), "image_std": self.std.flatten().tolist()}
        write_json(folder / "preprocessor_config.json", described)


def as_images(pixels: Tensor) -> Tensor:
    """Decoded photos (bytes, channels last) as the encoders take them."""
    return pixels.permute(0, 3, 1, 2).float().div_(255)


def _transformer(settings: ImageEncoder) -> _Backbone:
    from transformers import ImageProcessingMixin

    source, repository = hub_source(settings)
    network = load_transformer(settings, tower="vision_config")
    preprocessing = ImageProcessingMixin.get_image_processor_dict(source)[0]
    size = settings.size or getattr(network.config, "image_size", 224)
    return _Backbone(network, size, preprocessing["image_mean"], preprocessing["image_std"], repository)


def _conv4(settings: ImageEncoder) -> _Backbone:
    """The PMTL paper's small network. Small images keep their resolution through the last two blocks."""
    if settings.pretrained:
        raise InputError(f"{settings.name} has no pretrained weights. Set the encoder's `pretrained` to false.")
    size = settings.size or CONV4_SIZE
    layers: list[nn.Module] = []
    for block in range(4):
        layers += [nn.Conv2d(64 if block else 3, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64), nn.ReLU()]
        if block < 2 or size > 32:
            layers.append(nn.MaxPool2d(2))
    if settings.name == "conv4":  # a prototypical network keeps the whole map instead
        layers.append(nn.AdaptiveAvgPool2d(1))
    return _Backbone(nn.Sequential(*layers, nn.Flatten()), size)


def _timm(settings: ImageEncoder) -> _Backbone:
    import timm

    name = settings.name.removeprefix("timm/")
    if not timm.is_model(name):
        raise unknown_name("image encoder", name, timm.list_models(), listed=False)
    weights = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    size = settings.size or weights.input_size[-1]
    options: dict[str, Any] = {"img_size": size} if weights.fixed_input_size else {}
    if settings.weights:
        options["pretrained_cfg_overlay"] = {"file": str(settings.weights), "custom_load": False}
    network = timm.create_model(name, pretrained=settings.pretrained, num_classes=0, **options)
    from_hub = settings.pretrained and not settings.weights
    return _Backbone(network, size, weights.mean, weights.std, weights.hf_hub_id if from_hub else None)


def _torchvision(settings: ImageEncoder) -> _Backbone:
    from torchvision import models

    name, _, tag = settings.name.removeprefix(TORCHVISION).partition(".")
    if name not in models.list_models(models):
        raise unknown_name("torchvision classifier", name, models.list_models(models), listed=False)
    releases = models.get_model_weights(name)
    if tag and tag not in releases.__members__:
        raise unknown_name(f"set of {name} weights", tag, releases.__members__)
    weights = releases[tag or "DEFAULT"]
    preprocessing = weights.transforms()
    size = settings.size or preprocessing.crop_size[0]
    options: dict[str, Any] = {"image_size": size} if name.startswith("vit_") else {}
    if name in ("googlenet", "inception_v3"):
        options = {"transform_input": True, "init_weights": False}
    network = models.get_model(
        name, weights=weights if settings.pretrained and not settings.weights else None, **options
    )
    if settings.pretrained and settings.weights:
        from timm.models import load_state_dict

        network.load_state_dict(load_state_dict(str(settings.weights)))
    _drop_classifier(network)
    return _Backbone(network, size, preprocessing.mean, preprocessing.std)


def _drop_classifier(network: nn.Module) -> None:
    for side_head in ("aux1", "aux2", "AuxLogits"):
        if hasattr(network, side_head):
            setattr(network, side_head, None)
            setattr(network, "aux_logits", False)  # noqa: B010
    last = [name for name, module in network.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)][-1]
    network.set_submodule(last, nn.Identity())
