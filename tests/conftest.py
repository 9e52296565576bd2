import os
import shutil

import pytest
from catalogs import write_catalog

import pmtl_lightning

os.environ["HF_HUB_OFFLINE"] = "1"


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


@pytest.fixture
def options(shop, trained, tmp_path):
    """The options of `run` for a copy of `trained`, which a test may change."""
    shutil.copytree(trained.folder, tmp_path / "run")
    return {"data": shop, "out": tmp_path / "run", "configs": "tiny"}
