import os
import shutil
import sys

import pytest
import torch
from catalogs import read_csv, write_catalog

import pmtl_lightning

os.environ["HF_HUB_OFFLINE"] = "1"
# Tests reach no real service and no real job, whatever the shell that started them had set.
for name in [name for name in os.environ if name.startswith(("WANDB_", "SLURM_", "AWS_", "FSSPEC_"))]:
    del os.environ[name]
os.environ.update(WANDB_BASE_URL="http://127.0.0.1:9", AWS_EC2_METADATA_DISABLED="true")
if sys.platform == "linux":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"


@pytest.fixture(autouse=True)
def _own_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    """The generated catalog as a CSV with photo files. Tests only read it."""
    return write_catalog(tmp_path_factory.mktemp("shop"))


@pytest.fixture(scope="session")
def trained(shop, tmp_path_factory):
    """Three levels trained on `shop`. Tests only read it."""
    return pmtl_lightning.run("level3", data=shop, out=tmp_path_factory.mktemp("trained"), configs="tiny")


@pytest.fixture(scope="session")
def fused(shop, tmp_path_factory):
    """The default recipe's fusion, trained on `shop`. Tests only read it."""
    return pmtl_lightning.run(data=shop, out=tmp_path_factory.mktemp("default"), configs="tiny")


@pytest.fixture
def rows(shop):
    return [{**row, "image": str(shop.parent / row["image"])} for row in read_csv(shop)[:40]]


@pytest.fixture
def page():
    """A tab of headless Chromium. A dialog, an error in a script or a blocked load fails the test."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser, faults = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"]), []
        tab = browser.new_page()
        tab.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        tab.on("pageerror", faults.append)
        tab.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        yield tab
        browser.close()
    assert faults == []


@pytest.fixture
def options(shop, trained, tmp_path):
    """The options of `run` for a copy of `trained`, which a test may change."""
    shutil.copytree(trained.folder, tmp_path / "run")
    return {"data": shop, "out": tmp_path / "run", "configs": "tiny"}


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=2, help="how often test_resume.py kills each of its pipelines")


def pytest_configure(config):
    # The other tests start more ranks than a machine may have GPUs, and expect tensors on the CPU.
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU, and `-m gpu`")
