"""The identity of pretrained weights, found without torch and without a network."""

from collections.abc import Iterable
from pathlib import Path

from pmtl_lightning.errors import InputError
from pmtl_lightning.files import digest_files


def local_weights(path: Path) -> str:
    if not path.exists():
        raise InputError(f"The weights {path} do not exist.")
    return digest_files(*(sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]))


def cached_weights(repositories: Iterable[str]) -> dict[str, str]:
    """The content hash of each hub model that this machine has. A model that it lacks cannot have changed."""
    found = {}
    for repository in repositories:
        from huggingface_hub import try_to_load_from_cache

        if (
            isinstance(cached := try_to_load_from_cache(repository, "model.safetensors"), str)
            and Path(cached).is_symlink()
        ):
            found[repository] = Path(cached).resolve().name  # the cache names each blob by its hash
    return found
