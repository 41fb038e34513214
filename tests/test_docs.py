import re
import shlex

import pytest
from PIL import Image
from runs import ROOT, SCRIPTS, train

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_python_example_runs(bars, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train("promatch", bars, "runs/labels")
    train("pec_cdc", bars, "runs/groups", "--epochs", 1)
    (tmp_path / "new_photos").mkdir()
    for name in ("a.png", "b.jpg"):
        Image.new("RGB", (30, 20), "grey").save(tmp_path / "new_photos" / name)
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/own-images.md").read_text("utf-8"), re.DOTALL)[1], names)
    assert set(names["labels"]) == {"a.png", "b.jpg"} and set(names["labels"].values()) <= {"-", "|", "=box"}
    assert {key: len(value) for key, value in names["answers"].items()} == {"cluster": 2, "confidence": 2, "novelty": 2}


def test_every_command_in_the_docs_parses():
    text = "\n".join(page.read_text("utf-8") for page in PAGES)
    commands = re.findall(r"\b(promatch|freematch|pec_cdc|moco)\.py( --[^`#&;\n]*)", text)
    assert len(commands) > 20
    for script, flags in commands:
        if "--help" not in flags:
            SCRIPTS[script].make_parser().parse_args(shlex.split(flags))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
