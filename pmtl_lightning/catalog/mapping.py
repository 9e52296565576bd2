"""A table of old and new paths, which renames, moves, merges and retires nodes. `docs/upkeep.md` has its rules."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from pmtl_lightning.catalog.column_names import squeezed
from pmtl_lightning.catalog.products import cell_text, split_either
from pmtl_lightning.catalog.tables import open_table
from pmtl_lightning.config import Location
from pmtl_lightning.errors import InputError, unknown_name
from pmtl_lightning.taxonomy import MAX_DEPTH, Node, Taxonomy, lineage, node_key, show

OLD = ("old", "from", "old_path", "old_category", "source")
NEW = ("new", "to", "new_path", "new_category", "target")


class Rule(NamedTuple):
    """An empty `new` retires the node. With `collapses`, all that is below it becomes that one leaf."""

    line: int
    old: Node
    new: Node
    collapses: bool = False
    splits: bool = False

    @property
    def stays(self) -> bool:
        return node_key(self.old) == node_key(self.new)

    def apply(self, node: Node) -> Node:
        return self.new + node[len(self.old) :] if self.new and not self.collapses else self.new


@dataclass(frozen=True)
class TreeMapping:
    """`rules` are by the key of their old path. The deepest that fits a node applies to it."""

    name: str
    rules: dict[Node, Rule] = field(default_factory=dict)
    respelt: dict[Node, str] = field(default_factory=dict)  # by key

    def rule_for(self, node: Node) -> Rule | None:
        return next((self.rules[own] for own in reversed(lineage(node_key(node))) if own in self.rules), None)

    def __call__(self, node: Node) -> Node:
        """Empty for a node that is retired."""
        node = rule.apply(node) if (rule := self.rule_for(node)) else node
        return tuple(self.respelt.get(node_key(own), own[-1]) for own in lineage(node)) if self.respelt else node

    def ids(self, old: dict[str, Node]) -> dict[str, Node]:
        """A moved node takes its id along. Of merged nodes' ids, the one that stayed comes last, and is shown."""
        moved = ((name, self(node)) for name, node in sorted(old.items(), key=lambda own: self(own[1]) == own[1]))
        return {name: node for name, node in moved if node}

    def error(self, line: int, problem: object) -> InputError:
        return InputError(f"{self.name}, line {line}: {problem}")


def read_mapping(
    path: Location, tree: Taxonomy, separator: str | None, examples: Collection[Node] | None
) -> TreeMapping:
    """`examples` are the labels of the rows that are added in the same update, if there are any."""
    mapping = TreeMapping(str(path))
    lines: dict[Node, dict[Node, Rule]] = defaultdict(dict)
    for rule in _rules(path, tree, separator, mapping):
        lines[node_key(rule.old)].setdefault(node_key(rule.new), rule)
    targets = {key for own in lines.values() for key in own}
    for key, own in lines.items():
        first, *others = own.values()
        if first.old not in tree.spans and (key not in targets or first.stays):
            raise mapping.error(first.line, unknown_name("path", show(first.old), map(show, tree.nodes), listed=False))
        if not (others or first.stays or first.old in tree.leaf_index) and node_key(first.new)[: len(key)] == key:
            raise mapping.error(first.line, f"'{show(first.old)}' would be below itself, which is a cycle.")
        mapping.rules[key] = _split(mapping, [first, *others], examples) if others else first
    followed = {key: _followed(mapping, rule, tree) for key, rule in mapping.rules.items()}
    mapping.rules.update(followed)
    _check_leaves(mapping, tree, refit=examples is not None)
    return mapping


def _rules(path: Location, tree: Taxonomy, separator: str | None, mapping: TreeMapping) -> Iterator[Rule]:
    table, spelling = open_table(path, OLD + NEW), {node_key(node): node[-1] for node in tree.nodes}
    header = [squeezed(name) for name in table.header]
    places = [[place for place, name in enumerate(header) if name in map(squeezed, names)] for names in (OLD, NEW)]
    if any(len(own) != 1 for own in places):
        raise InputError(f"{path} needs one column 'old' and one 'new'. Its columns are: {', '.join(table.header)}.")

    def node_of(line: int, cell: Any) -> Node:
        names = tuple(map(cell_text, cell)) if isinstance(cell, list) else split_either(cell_text(cell), separator)
        if "" in names or len(names) > MAX_DEPTH:
            raise mapping.error(line, f"'{show(names)}' has an empty level, or over the limit of {MAX_DEPTH}.")
        return tree.ids.get(names[0], names) if len(names) == 1 else names

    count = 0
    for count, (line, cells) in enumerate(table.rows(), 1):  # noqa: B007
        if not max(map(max, places)) < len(cells) <= len(header):
            advice = "Quote a path that has a comma. To retire a node, keep the comma and leave 'new' empty."
            raise mapping.error(line, f"there are {len(cells)} fields under a header of {len(header)}. {advice}")
        old, new = (node_of(line, cells[own[0]]) for own in places)
        if not old:
            raise mapping.error(line, "the old path is empty. A new category needs examples, in --add TABLE.")
        # One spelling for each node, unless the line is there to change it.
        spelt = tuple(spelling.setdefault(node_key(node), node[-1]) for node in lineage(new))
        if node_key(new) == node_key(old):
            changed = (node for node, name in zip(lineage(new), old, strict=True) if node[-1] != name)
            mapping.respelt.update((node_key(node), node[-1]) for node in changed)
        yield Rule(line, tree.respell(old), spelt)
    if not count:
        raise InputError(f"There are no rows below the header of {path}.")


def _split(mapping: TreeMapping, rules: list[Rule], examples: Collection[Node] | None) -> Rule:
    """The node's own rows then teach only what its parts have in common."""
    shown = {node for label in examples or () for node in lineage(node_key(label))}
    if rule := next((rule for rule in reversed(rules) if node_key(rule.new) not in shown), None):
        parts = " and ".join(f"'{show(own.new)}' (line {own.line})" for own in rules)
        raise mapping.error(
            rule.line,
            f"'{show(rule.old)}' is split into {parts}. A split needs examples: "
            "give a few rows of each part in --add TABLE.",
        )
    above = (node for node in lineage(rules[0].new) if all(node == rule.new[: len(node)] for rule in rules))
    common = max(above, key=len, default=())
    return Rule(rules[0].line, rules[0].old, common, collapses=True, splits=True)


def _followed(mapping: TreeMapping, rule: Rule, tree: Taxonomy) -> Rule:
    """The rule with its new path taken through the other rules."""
    chain, new = [rule], rule.new
    while not (chain[-1].stays or chain[-1].splits) and (later := mapping.rule_for(new)):
        # Into a part of a split, or to a level that a leaf gets below it.
        if (later.splits or later is chain[-1]) and len(new) > len(later.old):
            break
        if later in chain:
            lines = ", ".join(str(own.line) for own in chain[chain.index(later) :])
            raise mapping.error(chain[-1].line, f"lines {lines} form a cycle, from '{show(later.old)}' back to it.")
        if not later.new:
            raise mapping.error(chain[-1].line, f"'{show(new)}' is retired on line {later.line}. Name another path.")
        chain.append(later)
        new = later.apply(new)
    into_a_leaf = new in tree.leaf_index and node_key(mapping(new)) == node_key(new)
    return rule._replace(new=new, collapses=into_a_leaf or any(own.collapses for own in chain))


def _check_leaves(mapping: TreeMapping, tree: Taxonomy, refit: bool) -> None:
    moved = {leaf: new for leaf in tree.leaves if (new := mapping(leaf))}
    after = Taxonomy(moved.values())
    for leaf, new in moved.items():
        if len(new) > MAX_DEPTH:
            raise mapping.error(
                cast(Rule, mapping.rule_for(leaf)).line, f"'{show(new)}' is over {MAX_DEPTH} levels deep."
            )
        if new not in after.leaf_index and not refit:
            below = (own for own, path in moved.items() if path[: len(new)] == new)
            line = next(rule.line for rule in map(mapping.rule_for, [leaf, *below]) if rule and not rule.stays)
            raise mapping.error(
                line,
                f"the products of '{show(leaf)}' would stop at '{show(new)}', which would have leaves below it. "
                "Merge them into a leaf, or retire them.",
            )
    if len(after.leaves) < 2 and not refit:
        raise InputError(f"{mapping.name} leaves fewer than 2 categories.")
