"""Under `pag-ipu run --processes`, each process is an instance of PopDist."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pag_ipu import poptorch

pytestmark = pytest.mark.emulator_only("it stands in for poprun")


@pytest.mark.slow
def test_two_instances_give_the_weights_of_one(tmp_path):
    for count in "12":
        program = [Path(__file__).with_name("instances_program.py"), tmp_path / count]
        subprocess.run(
            [sys.executable, "-m", "pag_ipu", "run", "--processes", count, "--replicas", "4", *program], check=True
        )
    torch.testing.assert_close(torch.load(tmp_path / "2"), torch.load(tmp_path / "1"))


@pytest.mark.parametrize("drop_last, wanted", [(True, [0, 1, 2, 3, 4, 5]), (False, [0, 1, 2, 3, 4, 5, 6, 7])])
def test_the_loader_gives_each_instance_a_run_of_the_data(drop_last, wanted):
    found = []
    for index in range(3):
        options = poptorch.Options()
        options.Distributed.configureProcessId(index, 3)
        found += [int(x) for batch in poptorch.DataLoader(options, range(8), 2, drop_last=drop_last) for x in batch]
    assert found == wanted
    with pytest.raises(poptorch.Error, match="randomSeed"):
        poptorch.DataLoader(options, range(8), shuffle=True)
    with pytest.raises(poptorch.Error, match="process 2 of 3, but it is 0 of 1"):
        poptorch.inferenceModel(torch.nn.ReLU(), options)
