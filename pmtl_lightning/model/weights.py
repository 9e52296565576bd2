"""Networks on disk, as safetensors. They load with no network and no model cache."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import nn

from pmtl_lightning.config import Extractor, Level
from pmtl_lightning.files import link_or_copy, reading_stored
from pmtl_lightning.networks.encoder import quiet_transformers

BACKBONE = "encoder.network."
FAMILIARITY_FILE = "familiarity.safetensors"


def save_weights(module: nn.Module, path: Path, without: str | tuple[()] = ()) -> None:
    state = module.state_dict().items()
    save_file({name: tensor.cpu().contiguous() for name, tensor in state if not name.startswith(without)}, path)


def load_weights[N: nn.Module](module: N, path: Path, without: str | tuple[()] = ()) -> N:
    kept = {name: tensor for name, tensor in module.state_dict().items() if name.startswith(without)}
    with reading_stored(path):
        module.load_state_dict(kept | load_file(path))
    return module


def save_with_encoder(network: Any, folder: Path, name: str, encoder_in: Path | None = None) -> dict[str, Any]:
    """Store a network that has an `encoder` and `settings`, and return its description for `load_with_encoder`.

    `encoder_in` is another model's folder, which has the same encoder.
    """
    encoder = network.encoder
    if encoder.is_transformer and encoder_in:
        shutil.copytree(encoder_in / name, folder / name, copy_function=link_or_copy)
    elif encoder.is_transformer:  # in its own format, which later versions of transformers convert as they load it
        with quiet_transformers():
            encoder.network.save_pretrained(folder / name)
        encoder.save_preprocessing(folder / name)
    save_weights(network, folder / f"{name}.safetensors", BACKBONE if encoder.is_transformer else ())
    source = {"pretrained": encoder.is_transformer, "weights": Path(name) if encoder.is_transformer else None}
    settings = network.settings.model_copy(update={"encoder": encoder.settings.model_copy(update=source)})
    return dict(settings.model_dump(mode="json"))


def load_with_encoder[S: (Level, Extractor), N: nn.Module](
    build: Callable[[S], N], settings: S, folder: Path, name: str
) -> N:
    own_format = settings.encoder.weights is not None
    if own_format:
        encoder = settings.encoder.model_copy(update={"weights": (folder / name).absolute()})
        settings = settings.model_copy(update={"encoder": encoder})
    return load_weights(build(settings), folder / f"{name}.safetensors", BACKBONE if own_format else ())
