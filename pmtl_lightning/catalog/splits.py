"""Seeded splits, stratified by leaf, that keep duplicates together."""

import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

from pmtl_lightning.taxonomy import Node

TRAIN, FUSION_TRAIN, FUSION_DEV, TEST = "train", "fusion-train", "fusion-dev", "test"
HELD_OUT = (FUSION_TRAIN, FUSION_DEV)
FOLDS = 5
NO_FOLD = -1

Place = tuple[str, int]  # a side and a fold


def placeholders(keys: Sequence[Hashable], labels: Sequence[Node]) -> set[Hashable]:
    """Titles or photos that say nothing of a product: very many rows share them, or many unrelated rows do."""
    rows: dict[Hashable, list[Node]] = {key: [] for key, count in Counter(keys).items() if key and count > 20}
    for key, label in zip(keys, labels, strict=True):
        if key in rows:
            rows[key].append(label)
    very_many = max(100, len(keys) // 100)
    return {key for key, own in rows.items() if len(own) > very_many or len(set(own)) > 5}


def link(count: int, *links: Sequence[Hashable]) -> list[int]:
    """For each row, the first row of its cluster. Rows that share a non-empty key in any of `links` are one cluster."""
    first = list(range(count))

    def find(row: int) -> int:
        while first[row] != row:
            first[row] = first[first[row]]
            row = first[row]
        return row

    for keys in links:
        seen: dict[Hashable, int] = {}
        for row, key in enumerate(keys):
            if key:
                low, high = sorted((find(seen.setdefault(key, row)), find(row)))
                first[high] = low
    return [find(row) for row in range(count)]


def deal(
    rows: Sequence[int],
    labels: Sequence[Node],
    clusters: Sequence[int],
    hands: int,
    seed: int,
    dealt: Mapping[int, int],
) -> dict[int, int]:
    """Deal whole clusters into equal hands, each with its share of every label. Rows that are `dealt` stay."""
    members: dict[int, list[int]] = defaultdict(list)
    for row in rows:
        members[clusters[row]].append(row)
    chance = random.Random(seed)
    piles = list(members.values())
    chance.shuffle(piles)
    # The small ones come last, to even things out.
    piles.sort(key=lambda pile: (any(row in dealt for row in pile), len(pile)), reverse=True)
    sizes = [0] * hands
    of_label: dict[Node, list[int]] = defaultdict(lambda: [0] * hands)
    hand_of = {}
    for pile in piles:
        if earlier := [dealt[row] for row in pile if row in dealt]:
            chosen = max(earlier)
        else:
            held = of_label[Counter(labels[row] for row in pile).most_common(1)[0][0]]
            chosen = min(range(hands), key=lambda hand: (held[hand], sizes[hand], -hand))
        for row in pile:
            hand_of[row] = hand = dealt.get(row, chosen)
            sizes[hand] += 1
            of_label[labels[row]][hand] += 1
    return hand_of


def with_test_rows(
    labels: Sequence[Node], clusters: Sequence[int], given: Sequence[str], share: float, seed: int
) -> list[str]:
    """`given`, with a share of each label's open rows marked as test, in whole clusters. Each label keeps a row."""
    taken = {clusters[row] for row, side in enumerate(given) if side}
    piles: dict[int, Counter[Node]] = defaultdict(Counter)
    for label, cluster in zip(labels, clusters, strict=True):
        if cluster not in taken:
            piles[cluster][label] += 1
    sizes = Counter(label for pile in piles.values() for label in pile.elements())
    room = {label: min(round(share * size), size - 1) for label, size in sizes.items()}
    tested = set()
    for cluster in random.Random(seed).sample(list(piles), len(piles)):
        if all(count <= room[label] for label, count in piles[cluster].items()):
            tested.add(cluster)
            room.update((label, room[label] - count) for label, count in piles[cluster].items())
    return [TEST if cluster in tested else side for cluster, side in zip(clusters, given, strict=True)]


def as_given(place: Place, has_dev: bool) -> str:
    return "test" if place[0] == TEST else "dev" if has_dev and place[0] in HELD_OUT else "train"


def split_rows(
    labels: Sequence[Node], clusters: Sequence[int], given: Sequence[str], seed: int, kept: Mapping[int, Place] = {}
) -> tuple[list[str], list[int]]:
    """Each row's side and fold. Fold 0 is the held-out fifth, and test rows have no fold.

    `given` is the user's own split: `train`, `dev`, `test` or empty. Where it allows, rows stay where they are `kept`.
    """
    first = int("dev" in given)
    given = [own or (as_given(kept[row], bool(first)) if row in kept else "") for row, own in enumerate(given)]
    # A row that the user left open follows its duplicates.
    chosen = {clusters[row]: side for side in ("train", "dev", "test") for row, own in enumerate(given) if own == side}
    given = [own or chosen.get(clusters[row], "train") for row, own in enumerate(given)]
    open_rows = [row for row, side in enumerate(given) if side == "train"]
    folds = [0 if side == "dev" else NO_FOLD for side in given]
    dealt = {row: fold - first for row, (_, fold) in kept.items() if fold >= first}
    for row, hand in deal(open_rows, labels, clusters, FOLDS - first, seed, dealt).items():
        folds[row] = hand + first

    taught = {labels[row] for row in open_rows if folds[row]}
    held: dict[int, list[int]] = defaultdict(list)
    for row in open_rows:
        if not folds[row]:
            held[clusters[row]].append(row)
    for turn, pile in enumerate(held.values()):
        if any(labels[row] not in taught for row in pile):
            for row in pile:
                folds[row] = 1 + turn % (FOLDS - 1)
                taught.add(labels[row])

    dealt = {
        row: (side == FUSION_TRAIN) * (1 + row % (FOLDS - 1)) for row, (side, _) in kept.items() if side in HELD_OUT
    }
    hands = deal([row for row, fold in enumerate(folds) if fold == 0], labels, clusters, FOLDS, seed, dealt)
    sides = [
        TEST if fold == NO_FOLD else TRAIN if fold else FUSION_TRAIN if hands[row] else FUSION_DEV
        for row, fold in enumerate(folds)
    ]
    return sides, folds
