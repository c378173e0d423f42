"""The choice of backend, and the `pag-ipu` command, each in a process of its own."""

import os
import subprocess
import sys

import pytest

from pag_ipu.cli.main import main

pytestmark = pytest.mark.emulator_only("it stands in for the SDK")
NAME = "import pag_ipu.backend as backend; print(backend.NAME)"


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env={**os.environ, **environment}
    )


def sdk(folder, source):
    (folder / "popxl").mkdir()
    (folder / "popxl" / "__init__.py").write_text(source)
    (folder / "popxl" / "ops.py").write_text("from pag_ipu.emulator.popxl.ops import *")
    (folder / "popxl" / "errors.py").write_text("class UndefinedValue(Exception): ...")
    return str(folder)


def test_with_no_sdk_the_emulator_is_chosen_and_nothing_heavy_is_imported():
    check = "; import sys; print({'jax', 'torch', 'onnx', 'llvmlite', 'popxl'} & set(sys.modules))"
    assert python("-c", NAME + check).stdout.split() == ["emulator", "set()"]
    assert "popxl was not found" in python("-c", NAME, PAG_IPU_BACKEND="sdk").stderr


def test_an_sdk_is_chosen_unless_the_emulator_is_forced(tmp_path):
    path = sdk(tmp_path, "from pag_ipu.emulator.popxl import *\ndel ops")
    assert python("-c", NAME, PYTHONPATH=path).stdout == "sdk\n"
    assert python("-c", NAME, PYTHONPATH=path, PAG_IPU_BACKEND="emulator").stdout == "emulator\n"


def test_a_broken_sdk_is_an_error(tmp_path):
    result = python("-c", NAME, PYTHONPATH=sdk(tmp_path, "raise RuntimeError('no libpoplar')"))
    assert result.returncode and "popxl does not import (no libpoplar)" in result.stderr


PROGRAM = """
import sys, popart, popart._internal.ir, popxl, popxl.ops as ops, pag_ipu.backend
ir = popxl.Ir()
with ir.main_graph:
    stream = popxl.d2h_stream((), popxl.int32)
    ops.host_store(stream, popxl.variable(int(sys.argv[1])) * 2)
with popxl.Session(ir, "ipu_hw") as session:
    print(session.run()[stream], pag_ipu.backend.NAME, popart.popart_exception.__name__)
popart.SessionOptions()
"""


def test_run_serves_popxl_and_hardware_only_when_asked(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    assert "needs the Poplar SDK" in python("-m", "pag_ipu", "run", tmp_path / "program.py", "21").stderr
    result = python("-m", "pag_ipu", "run", "--emulate-hardware", "-m", "program", "21", PYTHONPATH=str(tmp_path))
    assert result.stdout == "42 emulator popart_exception\n"
    assert "Nothing runs on an IPU" in result.stderr and "popart.SessionOptions is not available" in result.stderr


def test_run_serves_poptorch():
    script = "import poptorch.optim, pag_ipu.poptorch as ours; print(poptorch.optim is ours.optim)"
    assert python("-m", "pag_ipu", "run", "-m", "timeit", "-n1", "-r1", script).stdout.startswith("True")


@pytest.mark.parametrize(
    "data, words", [(None, "No such file"), (b"short", "5 bytes"), (b"\xff\xfe" * 99, "not UTF-8")]
)
def test_the_demo_names_what_is_wrong_with_a_file(data, words, tmp_path, capsys):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    assert main(["demo", str(tmp_path / "text")]) == 2 and words in capsys.readouterr().err
