import asyncio
import base64
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import schemathesis
from catalogs import SCRIPT, read_csv, write_catalog
from hypothesis import HealthCheck, given, settings

from pmtl_lightning import InputError, index, load, open_index, run, serve
from pmtl_lightning.config import Ask, Serving
from pmtl_lightning.server.batching import Batcher
from pmtl_lightning.server.guard import MOST_BODY_BYTES
from pmtl_lightning.server.listening import listen, server_on
from pmtl_lightning.threads import chunks


@contextmanager
def served(model, gallery=None, **options):
    serving = Serving(port=0, **options)
    with listen(serving) as listener:
        url = "http://{}:{}".format(*listener.getsockname())
        server = server_on(listener, model, gallery, serving)
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def model(fused):
    return load(fused)


@pytest.fixture(scope="module")
def gallery(fused, shop, tmp_path_factory):
    index(shop, folder := tmp_path_factory.mktemp("served") / "index", model=fused)
    return open_index(folder)


@pytest.fixture(scope="module")
def client(model, gallery):
    with served(model, gallery) as own:
        yield own


def item(row):
    photo = base64.b64encode(Path(row["image"]).read_bytes()).decode()
    return {key: row[key] for key in ("id", "title", "description")} | {"image": photo}


def test_every_route_answers_as_python_does(client, model, rows):
    asked = {"min_precision": 0.95, "top_k": 2}
    rows = [{**row, "parent": "Garden" * (place % 2)} for place, row in enumerate(rows[:8])]
    items = [item(row) | {"parent": row["parent"]} for row in rows]
    ways = [
        client.post("/predict/batch", json={"items": items, **asked}).json()["answers"],
        [client.post("/predict", json=own | asked).json() for own in items],
        [
            client.post("/predict/upload", data={**own, **asked}, files={"image": base64.b64decode(photo)}).json()
            for own, photo in ((own, own.pop("image")) for own in items)
        ],
    ]
    for answers in ways:
        for got, own in zip(answers, model.predict(rows, parent_column="parent", **asked).itertuples(), strict=True):
            named = [got["id"], got["category"], got["safe_category"], got["note"], got["top"][1]["category"]]
            assert named == [own.id, own.category, own.safe_category, own.note, own.category_2]
            assert got["confidence"] == pytest.approx(own.confidence, abs=0.001)


def test_search_answers_as_python_does(client, gallery, rows):
    def ids(found):
        return [hit["id"] for hit in found["hits"]]

    photo, queries = Path(rows[0]["image"]).read_bytes(), [{"image": item(rows[0])["image"]}, {"id": "P002"}]
    expected = [ids(gallery.search(k=3, **query)[0]) for query in ({"image": photo}, {"id": "P002"})]
    assert list(map(ids, client.post("/search/batch", json={"queries": queries, "k": 3}).json()["answers"])) == expected
    assert [ids(client.post("/search", json=query | {"k": 3}).json()) for query in queries] == expected
    mixed = client.post("/search/batch", json={"queries": [{"id": "gone"}, queries[1]], "k": 3}).json()["answers"]
    assert ("no product" in mixed[0]["note"], ids(mixed[1])) == (True, expected[1])
    assert ids(client.post("/search/upload", data={"k": 3}, files={"image": photo}).json()) == expected[0]


def test_bad_input_gets_a_4xx_that_names_its_cause(client, rows):
    as_json = {"content-type": "application/json"}
    for route, request, status, cause in [
        ("/predict", {"json": {"image": rows[0]["image"]}}, 422, "Paths and URLs are never read"),
        ("/predict", {"json": {"image": f"{client.base_url}/health"}}, 422, "Paths and URLs are never read"),
        ("/predict/upload", {"data": {"image": rows[0]["image"]}}, 422, "image"),
        ("/predict/upload", {"files": {"image": b"not a photo"}}, 422, "photo is damaged"),
        ("/predict/upload", {"json": {"title": "a"}}, 422, "takes a form"),
        ("/predict", {"json": {"title": "a", "id": 1.10}}, 422, "as a string"),
        ("/predict", {"json": {}}, 422, "no title; no photo"),
        ("/predict", {"json": {"titel": "a"}}, 422, "titel"),
        ("/predict", {"json": {"title": "a", "text": {"brand": "b"}}}, 422, "brand"),
        ("/predict", {"json": {"title": "a" * 100_001}}, 422, "100000"),
        ("/predict", {"json": {"title": "a", "min_precision": 97}}, 422, "min_precision"),
        ("/predict", {"files": {"image": b"\xff"}}, 422, "/upload"),
        ("/predict", {"content": b'{"\\ud800": 1', "headers": as_json}, 422, "JSON"),
        ("/predict", {"content": b'{"\\ud800": 1}', "headers": as_json}, 422, ""),
        ("/predict", {"content": b"[" * 100_000, "headers": as_json}, 400, "parsing"),
        ("/predict", {"content": iter([b" " * (MOST_BODY_BYTES + 1)])}, 413, "32 MiB"),
        ("/predict", {"json": {"title": "a"}, "headers": {"host": "rebound.example"}}, 400, "loopback"),
        ("/predict/batch", {"json": {"items": [{}] * 257}}, 422, "256"),
        ("/search", {"json": {"id": "P001", "text": "a"}}, 422, "exactly one"),
        ("/search", {"json": {"id": "gone"}}, 422, "no product"),
        ("/search", {"json": {"id": "P001", "under": "Kitchn"}}, 422, "Kitchen"),
    ]:
        response = client.post(route, **request)
        assert (response.status_code, cause in response.json()["detail"]) == (status, True), response.text


def test_a_body_that_is_too_long_is_refused_before_it_is_sent(client):
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        connection.sendall(b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999999\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_requests_that_wait_share_a_batch_and_a_full_queue_is_refused_at_once(fused, rows):
    model, entered, released, sizes = load(fused), threading.Event(), threading.Event(), []
    with served(model, queue=5) as client, ThreadPoolExecutor(6) as clients:
        answer = model.answer

        def held(batch, ask):
            sizes.append(len(batch.products))
            entered.set()
            released.wait(60)
            return answer(batch, ask)

        model.answer = held
        sent = [clients.submit(client.post, "/predict", json=item(rows[0]))]
        assert entered.wait(60)
        sent += [clients.submit(client.post, "/predict", json=item(row)) for row in rows[1:6]]
        while client.get("/health").json()["rows_waiting"] < 5:
            assert not any(own.done() for own in sent)
        refused = client.post("/predict", json=item(rows[6]))
        released.set()
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert [own.result().json()["category"] for own in sent] == [row["category"] for row in rows[:6]]
        assert sizes == [1, 5]
        assert 'pmtl_requests_total{route="/predict",status="503"} 1.0' in client.get("/metrics").text
        assert "--index" in client.post("/search", json={"text": "a"}).json()["detail"]


def test_a_linear_model_shares_large_batches_among_cores_and_each_client_gets_its_own_answers(shop):
    linear = load(run(data=shop, recipe="fast", configs="tiny"))
    titles = [row["title"] for row in read_csv(shop)]
    rows = [{"id": str(number), "title": titles[number % len(titles)]} for number in range(900)]
    expected = linear.predict(rows)
    together = linear.answer_together(list(linear.read(rows, labels=False)), Ask())
    assert [answer.id for answer in together] == list(expected["id"])
    with served(linear) as client, ThreadPoolExecutor(6) as pool:
        replies = pool.map(lambda some: client.post("/predict/batch", json={"items": some}), chunks(rows, 150))
        answers = [answer for reply in replies for answer in reply.json()["answers"]]
    assert [answer["category"] for answer in answers] == list(expected["category"])
    assert [answer["confidence"] for answer in answers] == pytest.approx(list(expected["confidence"]), abs=1e-5)


def test_one_jobs_fault_does_not_fail_those_in_its_batch():
    async def three():
        batcher = Batcher(10, 10, lambda rows: None)
        jobs = [batcher.submit("", lambda rows: [6 // row for row in rows], own) for own in ([1, 2], [0], [3])]
        return await asyncio.gather(*jobs, return_exceptions=True)

    first, second, third = asyncio.run(three())
    assert (first, type(second), third) == ([6, 3], ZeroDivisionError, [2])


def test_a_port_that_is_taken_is_named_before_the_model_loads(client):
    assert client.base_url.host == "127.0.0.1"
    with pytest.raises(InputError, match="already in use"):
        serve("no model", port=client.base_url.port)


def test_schemathesis_finds_no_server_error(client):
    schema = schemathesis.openapi.from_dict(client.get("/openapi.json").json())
    operations = [found.ok() for found in schema.get_all_operations()]
    assert len(operations) == 8
    for operation in operations:

        @settings(
            max_examples=10, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
        )
        @given(operation.as_strategy())
        def check(case):
            assert case.call(base_url=str(client.base_url), proxies={"http": ""}).status_code < 500

        check()


def test_the_page_sorts_a_title_and_a_photo_and_shows_users_text_as_text(tmp_path, page, rows):
    def hostile(rows):
        return [
            {**row, "title": f"&lt;script&gt;alert(1)&lt;/script&gt; {row['title']}"}
            | {"category": row["category"].replace(" > ", "|").replace("Kitchen", SCRIPT)}
            for row in rows
        ]

    table = write_catalog(tmp_path, hostile)
    result = run(data=table, configs="tiny", settings={"data.columns.separator": "|"})
    index(table, "index", model=result)
    with served(load(result), open_index("index")) as client:
        page.goto(str(client.base_url))
        page.click("button")
        assert "no title" in page.wait_for_selector("#problem").inner_text()
        page.fill("#title", f"{SCRIPT} Acme Blue Garden Rod")
        page.click("button")
        page.wait_for_selector("#answer")
        assert page.locator("#paths td").first.inner_text() == "Garden > Blue > Rods"
        page.fill("#title", rows[0]["title"])
        page.fill("#description", rows[0]["description"])
        page.set_input_files("#image", rows[0]["image"])
        page.click("button")
        page.wait_for_selector("#similar")
        assert page.inner_text("#safe") == f"File it under {SCRIPT} > Red > Plates"
        assert page.locator("#hits span").first.inner_text().startswith(SCRIPT)
        assert page.locator("#hits img").first.evaluate("image => image.decode().then(() => image.width)") == 96
        assert page.locator("script").count() == 1
