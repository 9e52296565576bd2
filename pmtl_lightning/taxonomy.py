"""The category tree. A node is its whole path, so `Men > Shoes` and `Women > Shoes` are two nodes."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from typing import Any, Self

Node = tuple[str, ...]

MAX_DEPTH = 12
_PLAIN = {0x2018: "'", 0x2019: "'", 0x201C: '"', 0x201D: '"', 0x2013: "-", 0x2014: "-", 0x200B: "", 0xFEFF: ""}
_TYPESET = re.compile(f"[{''.join(map(chr, _PLAIN))}]")  # `str.translate` is ten times as slow


def as_typed(text: str) -> str:
    """The text without what editors change unasked: spacing, curly quotes, dashes and the encoding of accents."""
    if not text.isascii():
        text = _TYPESET.sub(lambda mark: _PLAIN[ord(mark[0])], unicodedata.normalize("NFC", text))
    # Any white space but the plain one is unprintable. Most texts have none to collapse.
    return " ".join(text.split()) if "  " in text or not text.isprintable() else text.strip()


@lru_cache(maxsize=1 << 16)
def node_key(node: Node) -> Node:
    """What spellings of one node have in common."""
    return tuple(as_typed(name).casefold().replace("&amp;", "&") for name in node)


def _run_together(node: Node) -> str:
    return re.sub(r"[\s>-]", "", "".join(node))


def show(node: Node) -> str:
    return " > ".join(node)


def lineage(node: Node) -> list[Node]:
    """The node's ancestors from the top down, and then the node."""
    return [node[:depth] for depth in range(1, len(node) + 1)]


def commonest_spellings(labels: Mapping[Node, int]) -> dict[Node, Node]:
    """Map the key of every label, and of every ancestor of one, to its commonest spelling."""
    votes: dict[Node, Counter[str]] = defaultdict(Counter)
    for label, count in labels.items():
        for node in lineage(label):
            votes[node_key(node)][node[-1]] += count
    names = {key: min(counts, key=lambda name: (-counts[name], name)) for key, counts in votes.items()}
    return {key: tuple(names[ancestor] for ancestor in lineage(key)) for key in votes}


class Taxonomy:
    """A tree whose leaves are in depth-first order, so that the leaves below any node are one slice."""

    def __init__(self, nodes: Iterable[Node], ids: Mapping[str, Node] | None = None) -> None:
        """`ids` come from a taxonomy file, and may name nodes that are not in this tree."""
        self.nodes = sorted({ancestor for node in nodes for ancestor in lineage(node)})
        self.ids = dict(ids or {})
        parents = {node[:-1] for node in self.nodes}
        self.leaves = [node for node in self.nodes if node not in parents]
        self.depth = max(map(len, self.leaves), default=0)

    @cached_property
    def leaf_index(self) -> dict[Node, int]:
        return {leaf: index for index, leaf in enumerate(self.leaves)}

    @cached_property
    def spans(self) -> dict[Node, tuple[int, int]]:
        """For the root `()` and every node, the start and the end of its slice of `leaves`."""
        spans: dict[Node, tuple[int, int]] = {}
        for index, leaf in enumerate(self.leaves):
            for node in [(), *lineage(leaf)]:
                spans[node] = (spans.get(node, (index,))[0], index + 1)
        return spans

    @cached_property
    def id_of(self) -> dict[Node, str]:
        return {node: node_id for node_id, node in self.ids.items()}

    @cached_property
    def _by_key(self) -> dict[Node, Node]:
        return {node_key(node): node for node in self.nodes}

    @cached_property
    def _with_marks(self) -> dict[str, Node]:
        """Nodes with a `>` inside a name, whose written paths split in the wrong places."""
        return {_run_together(node_key(node)): node for node in self.nodes if ">" in "".join(node)}

    def respell(self, label: Node) -> Node:
        """The label as this tree spells it. Below the deepest node that the tree has, the label's own names stay."""
        if len(label) == 1:
            label = self.ids.get(label[0], label)
        key = node_key(label)
        if self._with_marks and key not in self._by_key and (whole := self._with_marks.get(_run_together(key))):
            return whole
        for depth in range(len(label), 0, -1):
            if known := self._by_key.get(key[:depth]):
                return known + label[depth:]
        return label

    def cut(self, depth: int) -> Taxonomy:
        """The top `depth` levels. Leaves that are shallower stay leaves."""
        return Taxonomy((leaf[:depth] for leaf in self.leaves), self.ids)

    def ancestors_at(self, depth: int) -> list[int]:
        """For each leaf, the index of its ancestor (or itself, if it is that shallow) among `cut(depth).leaves`."""
        indexes: dict[Node, int] = {}
        return [indexes.setdefault(leaf[:depth], len(indexes)) for leaf in self.leaves]

    def level_sizes(self) -> list[int]:
        sizes = Counter(map(len, self.nodes))
        return [sizes[depth] for depth in range(1, self.depth + 1)]

    def to_json(self) -> dict[str, Any]:
        return {"leaves": self.leaves, "ids": self.ids}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(map(tuple, stored["leaves"]), {node_id: tuple(node) for node_id, node in stored["ids"].items()})
