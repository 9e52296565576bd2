"""What only a GPU can show. `pytest -m gpu` runs these."""

import pytest
import torch
from catalogs import BOTH_BRANCHES, command

from pmtl_lightning import evaluate, load, run
from pmtl_lightning.config import ImageEncoder, TextEncoder
from pmtl_lightning.networks.image_encoders import PooledEncoder
from pmtl_lightning.networks.text_encoders import SentenceEncoder
from pmtl_lightning.training.level import LevelModule

pytestmark = pytest.mark.gpu


def test_training_is_in_mixed_precision_and_its_model_answers_alike_on_a_cpu(shop, monkeypatch):
    seen, loss = set(), LevelModule.loss

    def watched(self, batch):
        seen.add((batch["pixels"].device.type, torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")))
        return loss(self, batch)

    monkeypatch.setattr(LevelModule, "loss", watched)
    result = run("level3", data=shop, configs="tiny")
    assert seen == {("cuda", torch.cuda.is_bf16_supported(including_emulation=False) and torch.bfloat16)}
    assert result.metrics["level3"]["held-out"]["leaf_accuracy"] > 0.9
    on_gpu, on_cpu = (load(result, device).predict(shop) for device in ("cuda", "cpu"))
    assert (on_gpu["confidence"] - on_cpu["confidence"]).abs().max() < 0.001


def test_convolutions_give_the_cpus_features():
    torch.manual_seed(0)
    photos = torch.randint(256, (64, 64, 64, 3), dtype=torch.uint8)
    titles = [f"item {number} of the shop, in size {number % 7}" for number in range(64)]
    for encoder, rows in (
        (PooledEncoder(ImageEncoder(name="resnet18", pretrained=False, size=64)), photos),
        (SentenceEncoder(TextEncoder(name="textcnn", pretrained=False)), titles),
    ):
        on_cpu, on_gpu = (encoder.eval().to(device).embed(rows) for device in ("cpu", "cuda"))
        assert (on_gpu - on_cpu).abs().max() < 2e-5 * on_cpu.abs().max()


@pytest.mark.parametrize("devices", [1, 2])
def test_both_branches_learn_on_one_gpu_and_over_nccl(devices, shop, monkeypatch):
    if torch.cuda.device_count() < devices:
        pytest.skip(f"needs {devices} GPUs")
    monkeypatch.setenv("NCCL_DEBUG", "VERSION")
    finished = command(*BOTH_BRANCHES, "--data", shop, "--devices", devices)
    assert finished.returncode == 0, finished.stderr
    assert f"on {devices} x cuda" in finished.stderr
    assert devices == 1 or "NCCL version" in finished.stdout + finished.stderr
    assert evaluate("runs/default", shop, devices=devices)["leaf_accuracy"] > 0.9
