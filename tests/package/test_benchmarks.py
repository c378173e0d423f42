import json
import subprocess
import sys
from pathlib import Path

import pytest

RUN = Path(__file__).parents[2] / "benchmarks" / "run.py"


@pytest.mark.slow
@pytest.mark.emulator_only("it names the emulator's kernels")
def test_contenders_agree_and_results_are_written(tmp_path):
    command = [sys.executable, RUN, "lstm", "l2", "trivial", "--rounds", "1", "--no-growth", "--output", tmp_path]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    races = json.loads((tmp_path / "results.json").read_text())["races"]
    assert list(races) == ["lstm", "l2", "trivial"]
    assert "distance" in races["l2"]["contenders"]["pag_ipu"]["kernels"]
    assert "| LSTM step, nn.LSTM |" in printed and "not an IPU" in printed
    assert (tmp_path / "performance.png").read_bytes().startswith(b"\x89PNG")
