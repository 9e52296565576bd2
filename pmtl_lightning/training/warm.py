"""An earlier run's networks, with their heads matched by node to a changed tree."""

import copy
from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import nn

from pmtl_lightning.networks.level import LevelHead, Prototypes
from pmtl_lightning.taxonomy import Node, Taxonomy, node_key


def _places(nodes: Sequence[Node], renamed: Mapping[Node, Node]) -> dict[Node, int]:
    return {node_key(renamed.get(node, node)): place for place, node in enumerate(nodes)}


@torch.no_grad()
def matched(head: nn.Module, old: Sequence[Node], new: Sequence[Node], renamed: Mapping[Node, Node]) -> nn.Module:
    """A copy of a head that ends in a linear layer. A new class starts at the mean of the old ones."""
    own = cast(nn.Sequential, copy.deepcopy(head))
    before, places = cast(nn.Linear, own[-1]), _places(old, renamed)
    rows = torch.tensor([places.get(node_key(node), len(old)) for node in new])
    own[-1] = after = nn.Linear(before.in_features, len(new))
    for known, blank in ((before.weight, after.weight), (before.bias, after.bias)):
        blank.copy_(torch.cat([known, known.mean(0, keepdim=True)])[rows])
    return own


def matched_level(
    level: Sequence[LevelHead], old: Taxonomy, new: Taxonomy, depth: int, renamed: Mapping[Node, Node]
) -> list[LevelHead]:
    """With a network for each parent, a new parent starts from the first one's."""
    owners, networks = _places(old.cut(depth - 1).leaves, renamed), []
    per_parent = level[0].settings.backbones == "per-parent"
    for parent in new.cut(depth - 1).leaves if per_parent else [()]:
        own, classes = copy.deepcopy(level[owners.get(node_key(parent), 0) * per_parent]), new.cut(depth).leaves
        own.parents = torch.tensor(new.cut(depth).ancestors_at(depth - 1))
        solved = isinstance(own.head, Prototypes)
        own.head = (
            Prototypes(own.width, len(classes))
            if solved
            else matched(own.head, old.cut(depth).leaves, classes, renamed)
        )
        networks.append(own)
    return networks
