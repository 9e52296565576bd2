"""Catalogs in an S3 server and a web server, both on loopback."""

import logging
import random
from collections import Counter
from pathlib import Path

import boto3
import fsspec
import pandas as pd
import pytest
import torch
from catalogs import counts, photo, read_csv, serving, stored_weights, write_csv
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.wrappers import Request, Response

from pmtl_lightning import InputError, check, evaluate, load, plan, run
from pmtl_lightning.catalog import storage
from pmtl_lightning.catalog.products import Product
from pmtl_lightning.model.batch import Batch


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(storage, "FIRST_PAUSE_SECONDS", 0.001)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)


def point_s3_at(address, monkeypatch):
    for name, value in {"ACCESS_KEY_ID": "id", "SECRET_ACCESS_KEY": "secret", "ENDPOINT_URL": address}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    fsspec.get_filesystem_class("s3").clear_instance_cache()


@pytest.fixture
def bucket(shop, monkeypatch):
    """`shop` under s3://shop/2027/. `failing` counts how many reads of each key are still to fail."""
    moto, failing = create_backend_app("s3"), Counter()

    def flaky(environ, start_response):
        key = environ["PATH_INFO"].removeprefix("/shop/2027/")
        if environ["REQUEST_METHOD"] == "GET" and failing[key] > 0:
            failing[key] -= 1
            # A fault that neither botocore nor s3fs tries again by itself.
            return Response("<Error><Code>BadDigest</Code></Error>", 400)(environ, start_response)
        return moto(environ, start_response)

    with serving(flaky) as address:
        point_s3_at(address, monkeypatch)
        client = boto3.Session().client("s3", region_name="us-east-1")
        client.create_bucket(Bucket="shop")

        def put(name, content):
            client.put_object(Bucket="shop", Key=f"2027/{name}", Body=content)

        for file in shop.parent.rglob("*.*"):
            put(file.relative_to(shop.parent).as_posix(), file.read_bytes())
        yield put, failing


def test_a_catalog_in_s3_gives_the_same_model_as_its_local_copy_though_reads_fail(bucket, shop):
    put, failing = bucket
    failing.update(["catalog.csv", *random.Random(0).sample([row["image"] for row in read_csv(shop)], 30)])
    remote = {"data": "s3://shop/2027/catalog.csv", "out": "remote", "configs": "tiny"}
    result = run("level1", **remote)
    assert not +failing
    assert result.catalog["findings"] == []
    assert stored_weights("remote") == stored_weights(run("level1", data=shop, configs="tiny").folder) != {}
    assert evaluate(result, remote["data"]) == evaluate(result, shop)

    assert plan("level1", **remote)[0]["state"] == "done"
    put("images/P001.png", photo(1))
    assert plan("level1", **remote)[0]["state"] == "stale"

    failing["images/P002.png"] = storage.ATTEMPTS
    with pytest.raises(ConnectionError, match=r"P002.png could not be read in 5 attempts"):
        run("level1", **remote | {"out": "outage"})


def test_dirt_in_s3_is_found_as_on_a_disk(bucket, shop):
    put, _ = bucket
    names = ["none.png", "empty.png", "a,b +%41.png", "./images/P001.png", "../secret.png", "s3://other/x.png"]
    rows = pd.DataFrame({"title": names, "image": names, "category": list("ABABAB")})
    put("empty.png", b"")
    put(names[2], photo(1))
    put("parts/year=2027/0.parquet", rows.to_parquet())
    assert counts("s3://shop/2027/parts") == {"photo_missing": 1, "photo_empty": 1, "photo_url": 2}
    with pytest.raises(InputError, match="does not exist"):
        check("s3://shop/2027/none.csv")


@pytest.mark.parametrize("code", ["AccessDenied", "ExpiredToken"])
def test_a_forbidden_photo_is_noted_but_bad_credentials_end_the_job(code, trained, monkeypatch):
    with serving(Response(f"<Error><Code>{code}</Code></Error>", 403)) as address:
        point_s3_at(address, monkeypatch)
        model, rows = load(trained, root="s3://shop"), [{"image": "s3://shop/1.png"}]
        if code == "AccessDenied":
            assert model.predict(rows)["note"][0] == "photo may not be read"
        else:
            with pytest.raises(ConnectionError, match="refuses these credentials"):
                model.predict(rows)


def test_urls_are_fetched_only_under_the_root_which_the_model_keeps(shop):
    asked, failed = [], set()

    @Request.application
    def site(request):
        asked.append(request.path)
        file = shop.parent / request.path.removeprefix("/photos/")
        if request.path.endswith("moved.png"):
            return Response(status=302, headers={"Location": "/private/key.png"})
        if request.path.endswith("7.png") and request.path not in failed:
            failed.add(request.path)
            return Response(status=503)
        return Response(file.read_bytes()) if file.is_file() else Response(status=404)

    with serving(site) as address:
        table = write_csv(
            "t.csv", [{**row, "image": f"{address}/photos/{row['image']}"} for row in read_csv(shop)[:40]]
        )
        assert (counts(table), asked) == ({"photo_url": 40}, [])
        result = run("fe-image", data=table, configs="tiny", settings={"data.root": f"{address}/photos"})
        assert (result.catalog["findings"], len(failed)) == ([], 4)
        paths = ["photos/images/P001.png", "photos/none.png", "photos/moved.png"]
        paths += ["private/key.png", "photos-private/key.png", "photos/../key.png", "photos/%2E%2e/key.png"]
        notes = load(result).predict([{"image": f"{address}/{path}"} for path in paths])["note"].tolist()
        with pytest.raises(InputError, match="redirects"):
            check(f"{address}/moved.png")
    assert notes[:3] == ["", "photo missing", "photo missing"]
    assert notes[3:] == ["photo is a URL, which is not fetched"] * 4
    assert not [path for path in asked if "key" in path]
    assert not list(Path().rglob("*.tmp"))


def test_members_that_decode_a_photo_at_their_own_sizes_download_it_once(monkeypatch):
    reads = []
    monkeypatch.setattr(storage, "read", lambda url, most: reads.append(url) or photo(1))
    batch = Batch([Product(0, "", photos=(storage.Remote("s3://shop/1.png"),))])
    assert [len(own.pixels(size)[0]) for own, size in ((batch, 16), (batch.subset(torch.tensor([0])), 32))] == [1, 1]
    assert len(reads) == 1
