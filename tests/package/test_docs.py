"""Every Python block of a page runs, in order and in one namespace."""

import re
from pathlib import Path

import pytest

from pag_ipu import ops

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
SCRIPTS = ROOT / "scripts" / "README.md"
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": page.stem}
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", [*PAGES, SCRIPTS], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_script_is_listed():
    assert {path.name for path in SCRIPTS.parent.glob("*.py")} == set(re.findall(r"\((\w+\.py)\)", SCRIPTS.read_text()))


def test_every_op_is_listed():
    table = (ROOT / "docs" / "ops.md").read_text().split("\n## ")[0].partition("|---|")[2]
    assert sorted(re.findall(r"`(\w+)`", table)) == ops.__all__
