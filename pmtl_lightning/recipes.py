"""Layers of YAML, merged into one config and a graph of typed stages."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from pmtl_lightning.config import STAGE_KINDS, URL, Config, Modality, RecipeHead, Stage
from pmtl_lightning.errors import InputError, unknown_name
from pmtl_lightning.graph import Step, build_graph
from pmtl_lightning.taxonomy import MAX_DEPTH

Layer = dict[str, Any]

PROJECT_FILE = Path("pmtl.yaml")
PATH_KEYS = ("table", "taxonomy", "weights", "cache")
SECTIONS = ("data", "machine", "wandb", "stages", "every")
MAX_YAML_BYTES = 1 << 20


def shipped(folder: str) -> Path:
    """A folder of data, which is inside the package in a wheel and beside it in a checkout."""
    inside = Path(__file__).parent / folder
    return inside if inside.is_dir() else inside.parent.parent / folder


def merge(base: Layer, over: Layer) -> Layer:
    merged = dict(base)
    for key, value in over.items():
        both_mappings = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both_mappings else value
    return merged


def validate[S: BaseModel](settings: type[S], values: Any, prefix: str = "") -> S:
    try:
        return settings.model_validate(values)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        *parents, last = [str(part) for part in error["loc"]] or [""]
        if not error["loc"] and error["type"] == "value_error":
            raise InputError(f"{prefix.rstrip('.')}: {error['ctx']['error']}.") from None
        section = prefix + "".join(f"{parent}." for parent in parents)
        if error["type"] != "extra_forbidden":
            raise InputError(f"{section}{last} cannot be {error['input']!r}: {error['msg']}.") from None
        owner: Any = settings
        for parent in parents:
            owner = owner.model_fields[parent].annotation
        problem = unknown_name("setting", last, owner.model_fields)
        raise InputError(f"{section}{last}: {problem}" if section else str(problem)) from None


def _find(name: str | Path, what: str, *folders: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    known = {path.stem: path for folder in folders for path in sorted(shipped(folder).glob("*.yaml"))}
    if str(name) in known:
        return known[str(name)]
    if Path(name).suffix:
        raise InputError(f"The {what} file {Path(name).absolute()} does not exist.")
    raise unknown_name(what, str(name), known)


def _parse_yaml(text: str | bytes, source: object) -> Any:
    if len(text) > MAX_YAML_BYTES:
        raise InputError(f"{source} is over the limit of {MAX_YAML_BYTES:,} bytes for a config.")
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise InputError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from None


def _anchored(layer: Layer, folder: Path) -> Layer:
    """The layer with its paths made absolute, so that a file means the same from any working directory."""
    anchored = {}
    for key, value in layer.items():
        if isinstance(value, dict):
            value = _anchored(value, folder)
        elif key in PATH_KEYS and isinstance(value, str | Path) and not URL.match(str(value)):
            path = folder / os.path.expanduser(value)  # noqa: PTH111 - Path's can raise
            # One spelling from any directory. A linked table keeps its own folder, which its photos are relative to.
            value = str(path.parent.resolve() / path.name)
        anchored[key] = value
    return anchored


def _read(path: Path) -> Layer:
    layer = _parse_yaml(path.read_bytes(), path) or {}
    if not isinstance(layer, dict):
        raise InputError(f"{path} must hold `key: value` settings.")
    # A section whose lines are all commented out is null.
    return _anchored({key: own for key, own in layer.items() if own is not None or key not in SECTIONS}, path.parent)


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    parsed = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, as in stages.level2.epochs=5, and got '{assignment}'.")
        # Plain values stay text for pydantic to convert: as YAML, `>` would be syntax and `no` a boolean.
        text = "null" if text == "None" else text  # as a sweep's agent writes it
        structured = text == "null" or text.startswith("[")
        parsed[key.strip()] = _parse_yaml(text, f"--set {key}") if structured else text
    return parsed


def _nested(key: str, value: Any) -> Layer:
    first, _, rest = key.partition(".")
    return {first: _nested(rest, value) if rest else value}


def user_layers(configs: Sequence[str | Path], settings: Mapping[str, Any]) -> list[Layer]:
    """`pmtl.yaml` if there is one, then each named config, then each dotted setting. Later layers win."""
    files = [PROJECT_FILE] * PROJECT_FILE.is_file() + [_find(name, "config", "configs") for name in configs]
    return [*map(_read, files), *(_anchored(_nested(*setting), Path()) for setting in settings.items())]


def _recipe_layers(file: Path, profile: str, children: tuple[Path, ...] = ()) -> list[Layer]:
    """Those that the recipe extends, its own settings, and then its profile's: `cpu-large` is on top of `cpu`."""
    if file.resolve() in children:
        raise InputError(f"{file} extends itself.")
    own = _read(file)
    head = validate(
        RecipeHead,
        {key: own.pop(key) or RecipeHead.model_fields[key].default for key in RecipeHead.model_fields if key in own},
    )
    beside = [file.parent / name if Path(name).suffix else name for name in head.extends]
    bases = [_find(name, "recipe or config", "stages", "configs") for name in beside]
    profiles = head.profiles.model_dump(by_alias=True)
    return [
        *(layer for base in bases for layer in _recipe_layers(base, profile, (*children, file.resolve()))),
        own,
        *(profiles.get(name, {}) for name in (profile.partition("-")[0], profile)),
    ]


@dataclass(frozen=True)
class Recipe:
    """A recipe under the user's layers. It is checked as a whole, before any data is read."""

    config: Config
    layers: list[Layer]

    @classmethod
    def resolve(cls, layers: list[Layer]) -> Recipe:
        chosen: Layer = reduce(merge, layers, {})
        file = _find(str(chosen.get("recipe", "default")), "recipe", "stages")
        whole = [*_recipe_layers(file, str(chosen.get("profile"))), *layers]
        recipe = cls(validate(Config, _with_hint(whole)), whole)
        if "profile" not in chosen and recipe.config.profile != "auto":  # the recipe names its own
            return cls.resolve([*layers, {"profile": recipe.config.profile}])
        for layer in whole:  # a stage's settings are read from each
            validate(Config, {key: layer[key] for key in ("stages", "every") if key in layer})
        recipe._check()
        return recipe

    def steps(self, depth: int, modalities: Collection[Modality] = ("text", "image")) -> dict[str, Step]:
        """The stages that suit a catalog of this depth and with these modalities, parents first."""
        return build_graph(self._kinds(), self._settings, depth, modalities)

    def _kinds(self) -> dict[str, str]:
        return {name: stage["kind"] for name, stage in self.config.stages.items() if "kind" in stage}

    def _settings(self, kind: str, *names: str) -> Stage:
        values: Layer = {}
        for layer in self.layers:
            for over in [layer.get("every", {}).get(kind), *map(layer.get("stages", {}).get, names)]:
                values = merge(values, over or {})
        values.pop("kind", None)
        return validate(STAGE_KINDS[kind], values, f"stages.{names[-1]}.")

    def _check(self) -> None:
        declared = self._kinds()
        for kind in [*declared.values(), *self.config.every]:
            if not isinstance(kind, str) or kind not in STAGE_KINDS:
                raise unknown_name("kind of stage", str(kind), STAGE_KINDS)
        for name, kind in declared.items():
            if not re.fullmatch(r"[a-z][a-z0-9-]*", name) or name in ("cache", "wandb"):
                raise InputError(f"'{name}' cannot name a stage. Use lower-case letters, digits and dashes.")
            self._settings(kind, name)
        for kind in self.config.every.keys() - declared.values():  # a slip is refused even where it has no effect
            if unknown := self.config.every[kind].keys() - STAGE_KINDS[kind].model_fields.keys():
                raise unknown_name("setting", f"{unknown.pop()}", STAGE_KINDS[kind].model_fields)
        names = [*declared, *self.steps(MAX_DEPTH)]
        for name in [*self.config.stages, *self.config.outputs]:
            if name not in names:
                raise unknown_name("stage", name, [*declared, *self.steps(3)])


def _with_hint(layers: list[Layer]) -> Layer:
    """The merged layers, unless a stage's settings stand outside `stages`, which is an easy slip."""
    merged: Layer = reduce(merge, layers, {})
    for key in merged.keys() - Config.model_fields.keys():
        if str(key).rstrip("0123456789") in layers[0].get("stages", {}):
            raise InputError(f"Unknown setting '{key}'. Did you mean 'stages.{key}'?")
    return merged
