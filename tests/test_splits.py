import random
from collections import Counter, defaultdict

import pandas as pd
import pytest
from catalogs import photo, surveyed, write_csv

from pmtl_lightning.catalog import splits


def table(rows):
    pd.DataFrame(rows).to_parquet("t.parquet")
    return "t.parquet"


@pytest.mark.parametrize("seed", range(10))
def test_duplicates_stay_together_and_every_leaf_is_taught(seed):
    chance = random.Random(seed)
    count = chance.choice([8, 40, 300])
    rows = [
        {
            "title": chance.choice([str.upper, str.lower])(f"item {chance.randrange(4 * count)}"),
            "image": photo(chance.randrange(4 * count)),
            "group": chance.choice(["", "", f"g{chance.randrange(count)}"]),
            "category": f"c{int(chance.paretovariate(0.5))}",
        }
        for _ in range(count)
    ]
    found = surveyed(table(rows), seed).rows
    places = defaultdict(set)
    for given, row in zip(rows, found, strict=True):
        for key in filter(None, (given["title"].lower(), given["image"], given["group"])):
            places[key].add((row.side, row.fold))
    assert all(len(place) == 1 for place in places.values())
    assert {row.label for row in found} == {row.label for row in found if row.side == "train"}
    assert all((row.fold == 0) == (row.side != "train") for row in found)


def test_the_split_is_80_16_4_in_every_leaf_and_follows_the_seed():
    path = table([{"title": f"item {n}", "category": f"c{n % 4}"} for n in range(400)])
    rows = surveyed(path).rows
    for leaf in range(4):
        sides = Counter(row.side for row in rows if row.label == (f"c{leaf}",))
        assert sides == {"train": 80, "fusion-train": 16, "fusion-dev": 4}
    assert surveyed(path).rows == rows != surveyed(path, seed=1).rows


def test_a_placeholder_links_nothing():
    found = surveyed(table([{"title": f"item {n}", "image": photo(0), "category": "AB"[n % 2]} for n in range(200)]))
    assert Counter(row.side for row in found.rows)["train"] == 160
    assert Counter(finding.kind for finding in found.findings) == {"placeholder": 200}


def test_the_users_split_is_kept_and_its_leaks_and_unseen_labels_are_listed():
    rows = [
        ("a", "A", "train"),
        ("b", "B", "Train"),
        ("a", "A", "test"),
        ("c", "C", "val"),
        ("c", "C", ""),
        ("d", "A", ""),
    ]
    found = surveyed(table([dict(zip(("title", "category", "split"), row, strict=True)) for row in rows]))
    assert [row.fold > 0 for row in found.rows] == [True, True, False, False, False, True]
    assert found.rows[2].side == "test"
    assert found.taxonomy.leaves == [("A",), ("B",)]
    assert [(f.kind, f.line) for f in found.findings if f.kind != "single_row_leaf"] == [
        ("duplicate_across_splits", 3),
        ("unseen_category", 4),
        ("unseen_category", 5),
    ]


def test_an_unknown_split_is_refused():
    rows = [{"title": name, "category": name, "split": "holdout"} for name in "AB"]
    assert "'holdout'" in surveyed(write_csv("t.csv", rows)).blockers[0]


def test_rows_with_no_title_are_linked_by_their_description():
    rows = surveyed(table([{"description": f"text {n % 20}", "category": "AB"[n % 2]} for n in range(80)])).rows
    assert len({(row.details, row.fold) for row in rows}) == 20


@pytest.mark.parametrize("seed", range(10))
def test_kept_rows_stay_new_ones_follow_their_duplicates_and_a_fifth_is_still_held_out(seed):
    chance = random.Random(seed)
    labels = [(str(int(chance.paretovariate(0.7))),) for _ in range(1000)]
    clusters = splits.link(1000, [chance.randrange(1, 4000) for _ in labels])
    given = [chance.choice(["", "", "", "test"]) if seed % 2 and row < 700 else "" for row in range(1000)]
    before = dict(enumerate(zip(*splits.split_rows(labels[:700], clusters[:700], given[:700], seed), strict=True)))
    after = dict(enumerate(zip(*splits.split_rows(labels, clusters, [""] * 1000, seed, before), strict=True)))
    # But for the duplicate of a new label's first row, which has to be trained on.
    taught = {labels[row] for row, (side, _) in before.items() if side == "train"}
    needed = {clusters[row] for row in range(700, 1000) if labels[row] not in taught}
    assert all(
        after[row] == own or (after[row][0] == "train" and clusters[row] in needed) for row, own in before.items()
    )
    for row in range(700, 1000):
        twins = {before[other][0] for other in before if clusters[other] == clusters[row]}
        assert not twins or after[row][0] in {*twins, "train"}
    assert 0.1 < sum(after[row][0] in splits.HELD_OUT for row in range(700, 1000)) / 300 < 0.3
    assert dict(enumerate(zip(*splits.split_rows(labels, clusters, [""] * 1000, seed, after), strict=True))) == after
