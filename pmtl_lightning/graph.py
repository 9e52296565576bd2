"""A recipe's stages as a graph, with the rows that each is fit on. A graph that would leak is refused."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, get_args

from pmtl_lightning.config import (
    STAGE_KINDS,
    Choice,
    Extractor,
    Fusion,
    Head,
    Level,
    Modality,
    Ngram,
    Prepare,
    Side,
    Stage,
    Trained,
)
from pmtl_lightning.errors import InputError, unknown_name

SIDES: tuple[Side, ...] = get_args(Side)


@dataclass(frozen=True)
class Step:
    """A stage in its place in the graph.

    It learns from the rows on the sides `fit_on`. `spent` are the sides for which its model has no unseen scores: none
    for a quick model, which scores every row from folds, and those of its ancestors too for a level.
    """

    name: str
    settings: Stage
    parents: tuple[str, ...] = ()
    depth: int = 0
    reads: frozenset[Modality] = frozenset()
    fit_on: tuple[Side, ...] = ()
    spent: tuple[Side, ...] = ()

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.parents[1:]  # the first is `prepare`

    def to_json(self) -> dict[str, Any]:
        """Without the name and the settings."""
        return {
            "parents": self.parents,
            "depth": self.depth,
            "reads": sorted(self.reads),
            "fit_on": self.fit_on,
            "spent": self.spent,
        }

    @classmethod
    def from_record(cls, name: str, record: Mapping[str, Any]) -> Self:
        settings, own = STAGE_KINDS[record["kind"]](**record["settings"]), record["step"]
        sides = tuple(own["fit_on"]), tuple(own["spent"])
        return cls(name, settings, tuple(own["parents"]), own["depth"], frozenset(own["reads"]), *sides)


def build_graph(
    kinds: Mapping[str, str], settings_of: Callable[..., Stage], depth: int, modalities: Collection[Modality]
) -> dict[str, Step]:
    """A stage of the kind `level` is a template: one stage for each level. Stages with nothing to read are left out."""
    steps = {"prepare": Step("prepare", Prepare())}
    named: dict[str, Step | None] = {}
    for name in sorted(kinds, key=lambda name: [kinds[name] == later.kind for later in (Choice, Fusion, Head)]):
        settings = settings_of(kinds[name], name)
        made: list[Step] = []
        if isinstance(settings, Head | Fusion | Choice):
            for unknown in (member for member in settings.inputs if member not in named):
                raise unknown_name(f"input of {name}", unknown, named)
            if members := [step for member in dict.fromkeys(settings.inputs) if (step := named[member])]:
                made = [COMBINERS[settings.kind](name, settings, members)]
        elif settings.reads in modalities and isinstance(settings, Level):
            for level in range(1, depth + 1):
                made.append(_level(f"{name}{level}", settings_of(Level.kind, name, f"{name}{level}"), *made[-1:]))
        elif settings.reads in modalities:
            made = [_reader(name, settings)]
        made = [step for step in made if step.reads]
        steps.update((step.name, step) for step in made)
        named[name] = made[-1] if made else None
    return steps


def is_quick(settings: Stage) -> bool:
    return isinstance(settings, Ngram) or (isinstance(settings, Extractor) and not settings.fine_tune)


def _in_order(*sides: Side) -> tuple[Side, ...]:
    return tuple(side for side in SIDES if side in sides)


def _reader(name: str, settings: Stage) -> Step:
    reads = frozenset(filter(None, [settings.reads]))
    if is_quick(settings) or not isinstance(settings, Trained):
        return Step(name, settings, ("prepare",), reads=reads, fit_on=SIDES)
    fit_on = _in_order(*(settings.fit_on or ["train"]), *SIDES[: bool(settings.shots)])  # shots come from `train`
    return Step(name, settings, ("prepare",), 0, reads, fit_on, fit_on)


def _level(name: str, settings: Any, above: Step | None = None) -> Step:
    if not above:
        return replace(_reader(name, settings.at_the_top()), depth=1)
    step = replace(_reader(name, settings), depth=above.depth + 1)
    if settings.backbones == "shared":  # it trains the levels above it too
        return step
    return replace(step, parents=("prepare", above.name), spent=_in_order(*step.fit_on, *above.spent))


def _fusion(name: str, settings: Fusion, members: list[Step]) -> Step:
    spent = {side for member in members for side in member.spent}
    unspent: list[Side] = ["fusion-train"] if "train" in spent else ["train", "fusion-train"]
    fit_on = _in_order(*(settings.fit_on or unspent))
    if settings.shots:
        raise InputError(f"{name} is a fusion, and `shots` is for levels and for text and image stages.")
    if "fusion-dev" in fit_on:
        raise InputError(f"{name} cannot be fit on fusion-dev: those rows are kept to choose among its fusions.")
    for member in members:
        if isinstance(member.settings, Fusion | Choice):
            raise InputError(f"{member.name} is a fusion, and cannot be an input of {name}. Name its inputs instead.")
        if shared := [side for side in member.spent if side in (*fit_on, "fusion-dev")]:
            raise InputError(
                f"This recipe leaks: {member.name} is fit on the {shared[0]} rows, where {name} needs scores that are "
                "new to its inputs. Change the `fit_on` of one of them."
            )
    reads = frozenset().union(*(member.reads for member in members))
    return Step(
        name, settings, ("prepare", *(member.name for member in members)), 0, reads, fit_on, _in_order(*fit_on, *spent)
    )


def _head(name: str, settings: Head, members: list[Step]) -> Step:
    for member in members:
        if not isinstance(member.settings, Extractor):
            raise InputError(f"The inputs of {name} must be text or image stages, and {member.name} is not.")
    # A fine-tuned encoder's features give away the labels that it was fit on.
    frozen = [member for member in members if is_quick(member.settings)]
    reads = frozenset().union(*(member.reads for member in frozen))
    return Step(name, settings, ("prepare", *(member.name for member in frozen)), reads=reads, fit_on=SIDES)


def _choice(name: str, settings: Choice, members: list[Step]) -> Step:
    (fusion,) = members
    if not isinstance(fusion.settings, Fusion):
        raise InputError(f"The input of {name} must be a stage of the kind `fusion`, and {fusion.name} is not.")
    return Step(name, settings, ("prepare", fusion.name), 0, fusion.reads, ("fusion-dev",), fusion.spent)


COMBINERS: dict[str, Callable[..., Step]] = {Head.kind: _head, Fusion.kind: _fusion, Choice.kind: _choice}
