import json

import pytest

from pag_ipu.cli.main import main
from tests.kge.reference import write_ring


@pytest.fixture
def folder(tmp_path):
    return write_ring(tmp_path / "ring")


@pytest.fixture
def command(capsys):
    """Gives the JSON of a `pag-ipu kge` command, or its message if it fails."""

    def run(*args):
        status, printed = main(["kge", *map(str, args)]), capsys.readouterr()
        run.output = printed.out
        return printed.err if status else json.loads(printed.out.splitlines()[-1])

    return run
