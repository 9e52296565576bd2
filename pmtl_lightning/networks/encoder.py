"""What text and image encoders share: where their weights come from, and what happens when they cannot be had."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import nn

from pmtl_lightning import config
from pmtl_lightning.errors import InputError, first_line
from pmtl_lightning.files import digest


class Encoder(nn.Module):
    """A backbone that gives `width` features. A Hugging Face one (`is_transformer`) is stored in its own format."""

    width: int
    is_transformer: bool
    # In bf16, a row's features move with the shape of its batch. With this, that shape depends on the row alone.
    steady = False

    def __init__(self, settings: config.Encoder, network: nn.Module, hub_repository: str | None) -> None:
        super().__init__()
        self.settings, self.network, self.hub_repository = settings, network, hub_repository

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def cache_name(self) -> str:
        """Stands for the weights as they are now, and for the settings that shape the features."""
        state = xxhash.xxh3_128(digest(self.settings.model_dump(exclude={"pretrained", "weights"})).encode())
        for tensor in self.state_dict().values():
            state.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy())
        return f"features-{state.hexdigest()}"

    @contextmanager
    def in_bf16(self) -> Iterator[None]:
        """For inference. Autocast alone casts a transformer's weights again for each batch, at half the speed."""
        exact = self.network
        if self.is_transformer:
            self.network = copy.deepcopy(exact).bfloat16()
        try:
            with torch.autocast(self.device.type, torch.bfloat16):
                yield
        finally:
            self.network = exact

    def save_preprocessing(self, folder: Path) -> None:
        """Write what a transformer needs beside its weights."""
        raise NotImplementedError


def filled(rows: torch.Tensor, count: int) -> torch.Tensor:
    """With copies of the last row, up to `count`."""
    return rows[torch.arange(count).clamp(max=len(rows) - 1)]


def without_tf32(inputs: torch.Tensor) -> AbstractContextManager[object]:
    """Outside training. A GPU's TF32 convolutions let a confidence or a likeness move by 0.001 with the batch."""
    if not inputs.is_cuda or torch.is_grad_enabled():
        return nullcontext()
    return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)


def has_bf16(device: torch.device) -> bool:
    """In hardware. Emulated bf16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


@contextmanager
def loading(settings: config.Encoder) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each hub client and each file format fails in its own way
        advice = "" if settings.weights else " Without a network, name a local copy in the encoder's `weights` setting."
        source = settings.weights or "its hub"
        raise InputError(
            f"The encoder {settings.name} could not be loaded from {source} ({first_line(error)}).{advice}"
        ) from error


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its bars and its tables of unused weights would bury the run's own progress."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def hub_source(settings: config.Encoder) -> tuple[str, str | None]:
    """What to give `from_pretrained`, and the hub repository if the weights come from one."""
    if settings.weights:
        return str(settings.weights), None
    return settings.name, settings.name if settings.pretrained else None


def load_transformer(settings: config.Encoder, tower: str) -> Any:
    """Of a model with two towers, only the one whose config is named `tower`."""
    from transformers import AutoConfig, AutoModel

    source = hub_source(settings)[0]
    with quiet_transformers():
        architecture = AutoConfig.from_pretrained(source, trust_remote_code=False)
        architecture = getattr(architecture, tower, architecture)
        options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}
        if settings.pretrained:
            network, report = AutoModel.from_pretrained(
                source, config=architecture, output_loading_info=True, **options
            )
            if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
                raise InputError(f"{source} lacks weights that {settings.name} needs, such as {missing[0]}.")
        else:
            network = AutoModel.from_config(architecture, **options)
    # Weights that no loss reaches would stop DDP. A pooler with weights of its own belongs to a pretraining task.
    if any(name.startswith("pooler.") for name, _ in network.named_parameters()):
        network.pooler = None
    for name, weight in network.named_parameters():
        weight.requires_grad_(not name.endswith("mask_token"))
    return network.train()  # it loads in eval mode, and Lightning would leave it so
