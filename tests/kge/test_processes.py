"""A run gives one result on any replicas and processes, and however it is interrupted."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.marks import in_ci

SMALL = ["--rank", "6", "--batch", "16", "--lr", "0.3", "--patience", "0"]


def figures(output):
    return [*map(float, re.findall(r"loss ([\d.]+)\n", output)), *json.loads(output.splitlines()[-1]).values()]


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--model", "transe", "--negatives", "32", "--sampling", "pooled"]])
def test_one_replica_and_four_give_the_same_run(options, folder, command):
    outputs = []
    for replicas in "14":
        flags = [*SMALL, *options, "--epochs", "4", "--validate-every", "0", "--replicas", replicas]
        assert command("train", folder, "--out", folder / replicas, *flags)["test_unseen"] == 1
        outputs.append(command.output)
    alone, sharded = map(figures, outputs)
    assert alone[3] < 0.8 * alone[0]
    np.testing.assert_allclose(sharded, alone, rtol=2e-3)


def start(folder, *launcher):
    options = [*SMALL, "--epochs", "15", "--replicas", "4", "--out", folder / "run"]
    command = [*(launcher or [sys.executable]), "-m", "pag_ipu", "kge", "train", folder, *options]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env={**os.environ, "TQDM_DISABLE": "1"}
    )


def first_epoch(process):
    return next(line for line in process.stdout if line.startswith("epoch"))


def unbroken_result(folder):
    result = start(folder).communicate()[0].splitlines()[-1]
    shutil.rmtree(folder / "run")
    return json.loads(result)


@pytest.mark.slow
def test_ctrl_c_saves_and_the_run_resumes_to_the_same_result(folder):
    expected, process = unbroken_result(folder), start(folder)
    first_epoch(process)
    process.send_signal(signal.SIGINT)
    assert "saved to" in process.communicate()[1] and process.returncode == 130
    output = start(folder).communicate()[0]
    assert "resuming" in output and json.loads(output.splitlines()[-1]) == expected


def children(process):
    return list(map(int, Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()))


@pytest.mark.slow
@pytest.mark.emulator_only("pag-ipu run is the emulator")
@pytest.mark.parametrize("victim", in_ci([0, 1], [1]))
def test_two_processes_survive_a_killed_rank_and_give_the_one_process_result(victim, folder):
    launcher = [sys.executable, "-m", "pag_ipu", "run", "--processes", "2"]
    expected, process = unbroken_result(folder), start(folder, *launcher)
    with contextlib.closing(process.stdout):
        first_epoch(process)
        ranks = children(process)
        os.kill(ranks[victim], signal.SIGKILL)
        assert f"rank {victim} was killed by SIGKILL" in process.communicate(timeout=60)[1]
    assert process.returncode and not any(Path(f"/proc/{rank}").exists() for rank in ranks)
    output = start(folder, *launcher).communicate()[0]
    assert "resuming" in output and json.loads(output.splitlines()[-1]) == pytest.approx(expected, abs=1e-3)
