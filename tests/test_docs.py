"""What the docs tell a user to type works, and they name every setting."""

import re
import shlex
from pathlib import Path

import pytest
from catalogs import write_catalog
from pydantic import BaseModel
from typer.testing import CliRunner

from pmtl_lightning import evaluate, run
from pmtl_lightning.cli import app
from pmtl_lightning.config import STAGE_KINDS, Config

ROOT = Path(__file__).parent.parent


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_readmes_commands_work(tmp_path, monkeypatch):
    Path("new.csv").write_bytes(write_catalog(tmp_path).read_bytes())
    Path("test.csv").write_bytes(Path("new.csv").read_bytes())
    lines = [shlex.split(line, comments=True) for block in blocks("README.md", "sh") for line in block.splitlines()]
    commands = [words[1:] for words in lines if words[:1] == ["pmtl-stage"]]
    Path("examples.csv").write_text(
        "id,title,category\n" + "".join(f"N{n},Green lamp {n},Attic > Lamps\n" for n in range(5))
    )
    monkeypatch.setattr("uvicorn.Server.run", lambda server, sockets: None)
    assert {words[0] for words in commands} == {own.callback.__name__ for own in app.registered_commands} - {"plan"}
    for words in commands:
        more = {"run": ["-c", "tiny"], "compare": ["-c", "tiny"], "serve": ["--port=0"]}.get(words[0], [])
        result = CliRunner().invoke(app, words + more)
        assert result.exit_code == 0, (words, result.exception)


def test_the_python_example_works():
    names = {}
    exec(blocks("docs/evaluation.md", "python")[0], names)
    assert len(names["answers"]) == names["metrics"]["rows"] == 240


def test_the_search_example_works():
    names = {}
    exec(blocks("docs/search.md", "python")[0], names)
    assert (len(names["hits"]), len(list(names["for_a_database"]))) == (3, 240)


def keys(settings):
    for name, field in settings.model_fields.items():
        yield name
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from keys(field.annotation)


@pytest.mark.parametrize("settings", [Config, *STAGE_KINDS.values()])
def test_every_setting_is_documented(settings):
    pages = "".join((ROOT / "docs" / page).read_text(encoding="utf-8") for page in ("configuration.md", "catalogs.md"))
    assert [key for key in keys(settings) if not re.search(rf"[`.]{key}[`.]|\b{key}:", pages)] == []


def test_the_demo_learns_real_photos():
    result = run("level1", configs="demo", settings={"stages.level.epochs": 1})
    assert evaluate(result, ROOT / "samples/fashion-mnist/test.parquet")["accuracy"][0] > 0.9  # the larger class is 0.6


def test_every_link_in_the_docs_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.is_file(), (page.name, path)
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8")) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", own).lower().replace(" ", "-") for own in headings], (
                page.name,
                anchor,
            )
