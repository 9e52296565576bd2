"""A level chain's speed against the bare network's, on a GPU if there is one. It needs no data and no network.

A GPU also times the default recipe, on photos alone.

Usage: python benchmarks/training.py OUT [SIZE [ROWS [BATCH_SIZE]]]
"""

import io
import sys
import time
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from transformers import SiglipVisionConfig

import pmtl_lightning
from pmtl_lightning.catalog.output import write_table
from pmtl_lightning.config import Machine
from pmtl_lightning.files import read_json, write_json
from pmtl_lightning.model.model import Model
from pmtl_lightning.training.ranks import precision

ENCODER, EPOCHS, LEAVES = "resnet18.tv_in1k", 2, 200


def synthetic_catalog(path: Path, rows: int) -> Path:
    chance = np.random.default_rng(0)

    def row(number: int) -> tuple[bytes, str]:
        blots = Image.fromarray(chance.integers(0, 255, (8, 8, 3), np.uint8))
        blots.resize((256, 256), Image.Resampling.BICUBIC).save(photo := io.BytesIO(), "JPEG")
        return photo.getvalue(), f"a{number % LEAVES // 40} > b{number % LEAVES // 8} > c{number % LEAVES}"

    write_table(path, {"image": bytes, "category": str}, map(row, range(rows)))
    return path


def bare_rate(device: torch.device, size: int, batch_size: int, steps: int) -> float:
    """The same network, optimiser and precision, on one tensor that is on the device already."""
    network = timm.create_model(ENCODER, num_classes=LEAVES).to(device, memory_format=torch.channels_last)
    images = torch.rand(batch_size, 3, size, size, device=device).contiguous(memory_format=torch.channels_last)
    labels, optimizer = (
        torch.randint(LEAVES, (batch_size,), device=device),
        torch.optim.AdamW(network.parameters(), fused=True),
    )

    def seconds_of(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            with torch.autocast(device.type, torch.bfloat16, enabled=precision(Machine(), device) == "bf16-mixed"):
                loss = torch.nn.functional.cross_entropy(network(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()  # a GPU may still be working
        return time.perf_counter() - started

    seconds_of(5)
    return steps * batch_size / seconds_of(steps)


def predicted_rate(model: Model, table: Path) -> float:
    started = time.perf_counter()
    return len(model.predict(table)) / (time.perf_counter() - started)


def time_the_default(out: Path, table: Path) -> None:
    """With an untrained encoder of SigLIP 2's shape."""
    SiglipVisionConfig().save_pretrained(out / "siglip")
    write_json(out / "siglip" / "preprocessor_config.json", {"image_mean": [0.5] * 3, "image_std": [0.5] * 3})
    settings = {"stages.fe-image.encoder": {"weights": str(out / "siglip"), "pretrained": False}}
    started = time.perf_counter()
    result = pmtl_lightning.run(data=table, out=out / "default", settings=settings)
    seconds, rate = time.perf_counter() - started, predicted_rate(pmtl_lightning.load(result), table)
    print(f"The default on photos: {seconds:.0f} s to run, and {rate:,.0f} rows/s to predict")


def main(out: Path, *given: int) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    size, rows, batch_size = (*given, *((224, 40_000, 256) if device.type == "cuda" else (128, 1200, 32))[len(given) :])
    encoder = {"name": ENCODER, "pretrained": False, "size": size}
    settings = {"stages.level": {"encoder": encoder, "epochs": EPOCHS, "batch_size": batch_size}}
    table = synthetic_catalog(out / "catalog.parquet", rows)
    result = pmtl_lightning.run("level3", data=table, out=out / "run", settings=settings)
    bare = bare_rate(device, size, batch_size, rows // batch_size)
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{name}, {ENCODER} at {size} px, batches of {batch_size}. The bare network: {bare:,.0f} rows/s")
    rates = []
    for level in ("level1", "level2", "level3"):
        rates.append(read_json(result.folder / level / "training.json")[-1]["rows_per_second"])
        cached = read_json(result.folder / level / "done.json")["seconds_to_cache_ancestors"]
        print(
            f"{level}: {rates[-1]:,.0f} rows/s, {rates[-1] / bare:.0%} of that; {cached:.1f} s to cache its ancestors"
        )
    print(f"An epoch of level3 takes {rates[0] / rates[2]:.2f} times one of level1")
    print(f"predict, three levels: {predicted_rate(pmtl_lightning.load(result), table):,.0f} rows/s")
    if device.type == "cuda":
        time_the_default(out, table)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
