"""A program that follows the manual of a release keeps working. The examples are frozen: mend the library instead."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.package.test_docs import BLOCK, PAGES, ROOT

TODAY = {page.name: BLOCK.findall(page.read_text()) for page in PAGES}


def pages():
    for page in sorted(Path(__file__).parent.glob("*/manual/*.md")):
        # Examples that today's page still has, in the same order, are run with it.
        remaining = iter(TODAY.get(page.name, []))
        is_run = all(block in remaining for block in BLOCK.findall(page.read_text()))
        yield pytest.param(page, id=f"{page.parents[1].name}-{page.name}", marks=[pytest.mark.exhaustive] * is_run)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(pages()))
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": page.stem}
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block, page.name, "exec"), namespace)


def output_of(*command):
    return subprocess.run([sys.executable, *command], stdout=subprocess.PIPE, check=True, text=True, cwd=ROOT).stdout


@pytest.mark.slow
@pytest.mark.emulator_only("`pag-ipu run` serves the emulator")
def test_run_serves_popxl_and_poptorch_under_their_own_names(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, popxl, poptorch\n"
        "from popxl.ops.call import call\n"
        "from popxl.tensor import Variable\n"
        "with popxl.Ir().main_graph:\n"
        "    w = popxl.variable(1.0)\n"
        "    print(isinstance(w, Variable), (w + 1).shape, poptorch.isRunningOnIpu(), *sys.argv[1:])\n"
    )
    assert output_of("-m", "pag_ipu", "run", "--emulate-hardware", script, "--rank", "1") == "True () False --rank 1\n"
