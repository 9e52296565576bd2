"""From rows to a taxonomy, with every kind of dirt counted."""

import unicodedata
from pathlib import Path

import pandas as pd
import pytest
from catalogs import counts, photo, surveyed, write_csv

from pmtl_lightning import InputError, check, plan
from pmtl_lightning.catalog.inputs import read_rows
from pmtl_lightning.catalog.products import split_photos
from pmtl_lightning.catalog.row import Row
from pmtl_lightning.catalog.seen import digests_of
from pmtl_lightning.catalog.sources import Sources
from pmtl_lightning.catalog.taxonomy_files import read_taxonomy
from pmtl_lightning.catalog.text import clean
from pmtl_lightning.config import Columns, Data

PATHS = [("Men", "Shoes"), ("Women", "Shoes"), ("Women", "Bags, belts & hats", "Day/Night")]


def labelled(*categories):
    return write_csv("t.csv", [{"title": f"item {n}", "category": name} for n, name in enumerate(categories)])


@pytest.mark.parametrize("separator", [" > ", ">", " >> ", "->", " &gt; "])
def test_usual_separators_give_one_taxonomy(separator):
    assert surveyed(labelled(*(separator.join(path) for path in PATHS))).taxonomy.leaves == sorted(PATHS)


def test_a_configured_separator_leaves_others_inside_names():
    found = surveyed(labelled("TV | > 50 in", "TV | Small"), columns={"separator": "|"})
    assert found.taxonomy.leaves == [("TV", "> 50 in"), ("TV", "Small")]


def test_levels_as_columns_give_the_same_taxonomy_and_a_gap_cuts_the_path():
    paths = [*PATHS, ("Men", "", "Lost")]
    rows = [dict(zip(["title", "a", "b", "c"], [str(path), *path, ""], strict=False)) for path in paths]
    found = surveyed(write_csv("t.csv", rows), columns={"category": ["a", "b", "c"]})
    assert found.taxonomy.leaves == sorted(PATHS)
    assert [f.kind for f in found.findings if f.line == 5] == ["gap_in_path", "inner_category"]


def test_spellings_of_a_node_merge_into_the_commonest():
    decomposed = unicodedata.normalize("NFD", "Café")
    table = labelled("men > shoes ", "Men > Shoes", "Men > Shoes", "Women > shoes", f"Men > {decomposed}", "MEN > Café")
    assert surveyed(table).taxonomy.leaves == [("Men", "Café"), ("Men", "Shoes"), ("Women", "shoes")]
    assert counts(table)["respelled"] == 2


def test_labels_that_look_like_numbers_or_nothing_stay_distinct():
    labels = ["007", "7", "1.10", "1.1", "NA", "None"]
    table = labelled(*labels, "")
    assert surveyed(table).taxonomy.leaves == sorted((label,) for label in labels)
    assert counts(table)["no_category"] == 1


def test_repeated_ids_block_training_and_are_named():
    rows = [{"id": name, "title": str(n), "category": "AB"[n % 2]} for n, name in enumerate(["x9", "y", "x9", "z"])]
    assert "repeat an id, among them: x9." in check(write_csv("t.csv", rows))["errors"][0]


def test_one_category_blocks_training():
    assert "at least 2 categories" in check(labelled("A", "A"))["errors"][0]


@pytest.mark.parametrize("columns", [{"text": "other"}, {"title": "other"}, {"category": ["category", "other"]}])
def test_a_mapped_column_that_is_missing_is_refused_with_those_that_exist(columns):
    with pytest.raises(InputError, match=r"no column 'other'.*title, category"):
        surveyed(labelled("A", "B"), columns=columns)


def test_a_title_under_another_name_is_not_passed_over():
    table = write_csv("t.csv", [{"sku": name, "name": name, "description": "Free", "category": name} for name in "AB"])
    with pytest.raises(InputError, match=r"no column 'title'.*init"):
        surveyed(table)
    assert check(table)["proposed_columns"]["title"] == "name"
    assert surveyed(table, columns={"title": "name"}).findings[0].detail == "'sku' may be the id"


def test_a_template_is_used_even_where_an_image_column_exists():
    table = photo_table(["https://shop.example/a.png"] * 2)
    Path("A.png").write_bytes(photo(1))
    assert [bool(row.photo) for row in surveyed(table, columns={"image": "{category}.png"}).rows] == [True, False]


GOOGLE = "# Version\n1 - Pets\n007 - Pets > Birds\n7 - Pets > Cats\n9 - Pets > Cats > 0 - 6 months\n20 - Toys\n"
SHOPIFY = (
    "# Format\n\ngid://shopify/TaxonomyCategory/ap     : Pets\ngid://shopify/TaxonomyCategory/ap-1   : Pets > Birds\n"
)


def test_a_taxonomy_file_lends_ids_and_spelling_and_its_empty_nodes_are_no_classes():
    Path("tree.txt").write_text(GOOGLE)
    found = surveyed(labelled("007", "pets > cats", "Pets > Dragons"), taxonomy=Path("tree.txt"))
    assert found.taxonomy.leaves == [("Pets", "Birds"), ("Pets", "Cats")]
    assert found.taxonomy.id_of["Pets", "Cats"] == "7"
    assert [f.detail for f in found.findings if f.kind == "not_in_taxonomy"] == ["Pets > Dragons"]


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        (
            SHOPIFY,
            {"gid://shopify/TaxonomyCategory/ap": ("Pets",), "gid://shopify/TaxonomyCategory/ap-1": ("Pets", "Birds")},
        ),
        ("Pets\r\nPets > Birds\r\n", {}),
    ],
)
def test_shopify_and_plain_taxonomy_files(text, ids):
    Path("tree.txt").write_bytes(text.encode("utf-16"))
    taxonomy = read_taxonomy(Path("tree.txt"))
    assert (taxonomy.leaves, taxonomy.ids) == ([("Pets", "Birds")], ids)


def photo_table(cells):
    rows = [{"title": f"item {n}", "image": cell, "category": "AB"[n % 2]} for n, cell in enumerate(cells)]
    for shade in range(len(cells)):
        Path(f"{shade}.png").write_bytes(photo(shade))
    return write_csv("t.csv", rows)


def test_each_kind_of_bad_photo_is_counted_and_its_row_is_kept_for_its_title():
    Path("empty.png").touch()
    Path("cut.png").write_bytes(photo(1)[:45])
    bad = ["gone.png", "empty.png", "cut.png", "https://shop.example/a,b.png", ""]
    table = photo_table([*bad, *(f"{n}.png" for n in range(80))])
    assert counts(table) == {"photo_missing": 1, "photo_empty": 1, "photo_unreadable": 1, "photo_url": 1, "no_photo": 1}
    assert (check(table)["usable_rows"], check(table)["errors"]) == (85, [])


def test_training_stops_when_over_a_twentieth_of_the_photo_files_fail():
    table = photo_table(["gone.png", *(f"{n}.png" for n in range(18))])
    assert str(Path("gone.png").absolute()) in check(table)["errors"][0]


def test_of_several_photos_the_first_readable_one_is_used():
    Path("a, b.png").write_bytes(photo(1))
    rows = surveyed(photo_table(["1.png", "gone.png, 1.png|2.png", "a, b.png", "2.png; 1.png"])).rows
    assert rows[0].photo == rows[1].photo == rows[2].photo != rows[3].photo


@pytest.mark.parametrize("wrap", [bytes, lambda data: {"bytes": data, "path": None}, lambda data: [data]])
def test_photo_bytes_in_parquet_equal_the_files(wrap):
    files = photo_table(["0.png", "1.png"])
    pd.read_csv(files).assign(image=[wrap(photo(0)), wrap(photo(1))]).to_parquet("t.parquet")
    assert surveyed(Path("t.parquet")).rows == surveyed(files).rows


@pytest.mark.parametrize(
    ("raw", "text"),
    [
        ("<p>Type d&#39;&eacute;l&eacute;ment</p><br/>USB&nbsp;3", "Type d'élément USB 3"),
        ("a<style>p {color: red}</style>b<SCRIPT>x = 1</script>c", "a b c"),
        ("Men\u2019s \u2013 cafe\u0301\u200b", "Men's - café"),
        ("Pens&notes, 3 < 4 > 2, <5 kg", "Pens&notes, 3 < 4 > 2, <5 kg"),
        ("\x1b[31m靴\x1b[0m\x00\tЩит", "靴 Щит"),
    ],
)
def test_text_is_cleaned(raw, text):
    assert clean(raw) == text


def test_urls_in_one_cell_keep_their_own_commas():
    urls = ["https://x.example/w_3,h_3/a.jpg", "https://x.example/w_3,h_3/b.jpg"]
    assert split_photos(", ".join(urls) + ";", str) == urls


@pytest.mark.parametrize(("mapped", "read"), [("packshot", ["a.png"]), ("{packshot}.jpg", ["b.png", "a.png.jpg"])])
def test_the_standard_image_column_comes_before_a_template_and_never_before_a_mapped_column(mapped, read):
    (product,) = read_rows([{"packshot": "a.png", "image": "b.png"}], Columns(image=mapped), labels=False, root=None)
    assert [Path(name).name for name in product.photos] == read


def test_a_template_finds_photos_in_any_folder():
    for name in ("images/x/1.png", "images/y/z/2.png", "images/y/z/11.png"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    products = read_rows([{"id": own} for own in "123"], Columns(image="images/**/{id}.png"), labels=False, root=None)
    found = [Path(product.photos[0]).relative_to(Path.cwd()).as_posix() for product in products]
    assert found == ["images/x/1.png", "images/y/z/2.png", "images/3.png"]


def test_a_tree_of_photos_is_watched_through_links_and_takes_no_run_folder():
    Path("elsewhere/Shoes").mkdir(parents=True)
    Path("photos").mkdir()
    Path("photos/Men").symlink_to(Path("elsewhere").absolute())
    sources = Sources.of_table(Data(table=Path("photos")))
    assert sources.unchanged()
    Path("elsewhere/Shoes/1.png").write_bytes(photo(1))
    assert not sources.unchanged()
    with pytest.raises(InputError, match="would become a part of the catalog"):
        plan(data="photos", out="photos/run")


def test_a_placeholder_is_not_among_what_a_model_has_seen():
    rows = [Row(number, "", "", "", 7 if number < 30 else 100 + number, (str(number % 9),)) for number in range(40)]
    assert digests_of(rows, ["image"]) == set(range(130, 140))


@pytest.mark.parametrize("lines", ["A|x\nA|y\nB", "1 - A > x\n2 - A > y\n3 - B"])
def test_a_taxonomy_file_may_have_the_catalogs_separator_or_its_own(lines):
    Path("tree.txt").write_text(lines)
    assert read_taxonomy(Path("tree.txt"), "|").leaves == [("A", "x"), ("A", "y"), ("B",)]


def test_a_test_share_that_can_take_no_row_is_refused():
    table = write_csv("t.csv", [{"title": f"t{n}", "category": "AB"[n % 2], "split": "train"} for n in range(20)])
    assert "No row can be set aside" in surveyed(table, test_share=0.2).blockers[0]
