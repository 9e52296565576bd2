"""Catalogs and trees for tests, and ways to run the command."""

import csv
import hashlib
import io
import random
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

from PIL import Image
from werkzeug.serving import make_server

from pmtl_lightning import check
from pmtl_lightning.catalog.generated import generated_records
from pmtl_lightning.catalog.survey import survey
from pmtl_lightning.config import Data
from pmtl_lightning.taxonomy import Taxonomy

COMMAND = [sys.executable, "-m", "pmtl_lightning"]


def command(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=240, **options)


def write_csv(path, rows, encoding="utf-8", **dialect):
    with Path(path).open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return Path(path)


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_catalog(folder, change=lambda rows: rows):
    """The generated catalog on disk. `change` edits its rows."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    rows = generated_records()
    for row in rows:
        (folder / "images" / f"{row['id']}.png").write_bytes(row["image"])
        row["image"] = f"images/{row['id']}.png"
    return write_csv(folder / "catalog.csv", change(rows))


def encoded(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def photo(shade):
    return encoded(Image.new("RGB", (8, 8), (shade % 256, shade // 256, 0)))


def surveyed(table, seed=0, **data):
    return survey(Data(table=table, **data), seed)


def counts(table, **options):
    return {finding["kind"]: finding["count"] for finding in check(table, **options)["findings"]}


def random_tree(chance, max_depth=8):
    """Uneven, with lone children, and with the same names under different parents."""
    leaves = {("a",) * chance.randint(1, max_depth), ("b",)}
    for _ in range(chance.randint(1, 30)):
        leaves.add(tuple(chance.choice("abc") for _ in range(chance.randint(1, max_depth))))
    return Taxonomy(leaves)


# One target that needs every kind of stage: a chain, a fine-tuned and a frozen encoder, and both kinds of fusion.
BOTH_BRANCHES = {
    "stages.fe-image.fine_tune": "true",
    "stages.fusion-train.inputs": "[level,fe-ngram,fe-text,fe-image,fe-head]",
    "stages.fusion-train.methods": "[highway,scores]",
}
BOTH_BRANCHES = ["run", "-c", "tiny", *(f"--set={key}={value}" for key, value in BOTH_BRANCHES.items())]


def stored_weights(run):
    """The bytes of every file of weights in a run folder."""
    files = Path(run).glob("*/*.safetensors")
    return {str(path.relative_to(run)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(app):
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()


SCRIPT = "<script>alert(1)</script>"


def vague_titles(count, seed, prefix="r"):
    """Twelve leaves in three departments. A title's words only lean towards its leaf, so the best model errs."""
    chance = random.Random(seed)

    def word(*key):
        return "".join(random.Random(str(key)).choices("bcdfghklmnprstvzaeiou", k=7))

    rows = []
    for number in range(count):
        department, shelf = chance.randrange(3), chance.randrange(4)
        kinds = chance.choices(
            [(department, shelf), (department,), (chance.randrange(3), chance.randrange(4)), ()], [4, 3, 1, 3], k=5
        )
        title = " ".join(word(*kind, chance.randrange(4)) for kind in kinds)
        rows.append({"id": f"{prefix}{number}", "title": title, "category": f"D{department} > S{shelf}"})
    return rows
