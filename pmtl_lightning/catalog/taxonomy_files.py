"""Taxonomy files: Google's (`id - path`), Shopify's (`id : path`), or one path on each line."""

import re
from pathlib import Path

from pmtl_lightning.catalog.products import split_path
from pmtl_lightning.catalog.text_files import read_lines
from pmtl_lightning.errors import InputError
from pmtl_lightning.taxonomy import MAX_DEPTH, Node, Taxonomy, commonest_spellings, node_key

WITH_ID = re.compile(r"(\d+)\s+-\s+(.+)|(\S+)\s+:\s+(.+)")


def read_taxonomy(path: Path, separator: str | None = None) -> Taxonomy:
    """`separator` is the catalog's. A published file keeps its `>` whatever that is."""
    lines = {number: line.strip() for number, line in enumerate(read_lines(path), 1)}
    lines = {number: line for number, line in lines.items() if line and not line.startswith("#")}
    if not lines:
        raise InputError(f"The taxonomy file {path} lists no category.")
    matches = {number: WITH_ID.fullmatch(line) for number, line in lines.items()}
    # A name such as "0 - 6 months" looks like an id too, so a few such lines make no file of ids.
    has_ids = sum(map(bool, matches.values())) > len(lines) / 2
    if separator and sum((separator in line) - (" > " in line) for line in lines.values()) <= 0:
        separator = None
    nodes: list[Node] = []
    ids: dict[str, Node] = {}
    for number, line in lines.items():
        node_id = ""
        if has_ids:
            if not (match := matches[number]):
                raise InputError(f"{path}, line {number}: expected `ID - PATH` or `ID : PATH`, as on the other lines.")
            node_id, line = (part for part in match.groups() if part)
        node = split_path(line, separator)
        if not node or "" in node or len(node) > MAX_DEPTH:
            raise InputError(f"{path}, line {number}: a path has no empty name, and a limit of {MAX_DEPTH} levels.")
        if node_id and ids.setdefault(node_id, node) != node:
            raise InputError(f"{path}, line {number}: the id {node_id} already names another category.")
        nodes.append(node)
    spelling = commonest_spellings(dict.fromkeys(nodes, 1))
    return Taxonomy(spelling.values(), {node_id: spelling[node_key(node)] for node_id, node in ids.items()})
