import json
from pathlib import Path

import pytest
from catalogs import command, photo, write_csv

from pmtl_lightning import InputError, check, init, plan


def table(header, *rows):
    return write_csv("shop.csv", [dict(zip(header.split(","), row, strict=True)) for row in rows])


def photos(*names):
    for shade, name in enumerate(names):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(photo(shade))


def test_other_names_and_a_photo_folder_are_found_and_plan_then_needs_no_option():
    photos("pics/a.png", "pics/b.png")
    rows = (
        ["s1", "Oil", "https://x.example/a", "a.png", "Food->Oil"],
        ["s2", "Tea", "https://x.example/b", "b.png", "Food->Tea"],
    )
    columns = init(table("sku,name,img_url,img_file,category_path", *rows))
    assert [columns[role] for role in ("id", "title", "image")] == ["sku", "name", ["pics/{img_file}"]]
    assert [status["stage"] for status in plan("level2")] == ["prepare", "level1", "level2"]


def test_level_columns_and_photos_named_after_ids():
    photos("images/1.jpg", "images/2.jpg")
    header = "id,masterCategory,subCategory,articleType,productDisplayName"
    shop = table(header, ["1", "Apparel", "Top", "Shirts", "Blue"], ["2", "Apparel", "Top", "Tees", "Red"])
    before = check(shop)
    assert before["proposed_columns"] == init(shop)
    assert before["proposed_columns"]["image"] == ["images/{id}.jpg"]
    assert (check(shop)["nodes_by_level"], check(shop)["modalities"]) == ([1, 1, 2], ["text", "image"])


def test_a_woocommerce_export():
    urls = "https://x.example/a.jpg, https://x.example/b.jpg"
    rows = ["1", "simple", "a", "Tee", "Clothing > Tees", urls], ["2", "simple", "b", "Album", "Music", ""]
    columns = init(shop := table("ID,Type,SKU,Name,Categories,Images", *rows))
    assert [columns[role] for role in ("id", "title", "category", "image")] == [
        "ID",
        "Name",
        ["Categories"],
        ["Images"],
    ]
    assert (check(shop)["errors"], check(shop)["modalities"]) == ([], ["text"])


def test_a_shopify_export_whose_handles_repeat():
    header = "Handle,Title,Body (HTML),Vendor,Product Category,Type,Variant SKU,Image Src"
    rows = [
        ["tee", "Tee", "<p>Soft</p>", "Acme", "Apparel > Tees", "tee", "t1", ""],
        ["tee", *[""] * 6, "https://x.example/a"],
    ]
    columns = init(shop := table(header, *rows, ["cap", "Cap", "", "Acme", "Apparel > Caps", "cap", "c1", ""]))
    assert [columns[role] for role in ("id", "group", "description", "text")] == [
        None,
        "Handle",
        "Body (HTML)",
        ["Vendor"],
    ]
    assert (check(shop)["errors"], check(shop)["usable_rows"]) == ([], 2)


def test_init_keeps_an_edited_file_and_says_what_it_cannot_find():
    shop = table("name,aisle", ["Oil", "A"], ["Tea", "B"])
    with pytest.raises(InputError, match=r"No column looks like the category.*name, aisle"):
        init(shop)
    edited = Path("pmtl.yaml").read_text().replace("# category:", "category: aisle")
    Path("pmtl.yaml").write_text(edited)
    assert check(shop)["leaves"] == 2
    with pytest.raises(InputError, match="--force"):
        init(shop)
    assert Path("pmtl.yaml").read_text() == edited


def test_check_exits_2_only_when_the_table_cannot_be_trained_on():
    dirty = command("check", table("title,category", ["a", "A"], ["b", "B"], ["c", ""]), "--json")
    assert (dirty.returncode, json.loads(dirty.stdout)["findings"][0]["kind"]) == (0, "no_category")
    blocked = command("check", table("id,title,category", ["\x1b[2J[red]", "a", "A"], ["\x1b[2J[red]", "b", "B"]))
    assert blocked.returncode == 2
    assert "\\x1b[2J[red]" in blocked.stderr
    assert "Traceback" not in blocked.stderr


def test_names_of_several_words_mark_the_header_before_a_value_that_is_a_known_name():
    rows = ["1", "Oil", "Beauty", "Body"], ["2", "Gel", "Beauty", "Hair"]
    assert init(table("Item ID,Item Name,Main Category,Sub Category", *rows))["category"] == [
        "Main Category",
        "Sub Category",
    ]
