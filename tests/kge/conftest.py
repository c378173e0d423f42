import pytest

from tests.kge.reference import write_ring


@pytest.fixture
def folder(tmp_path):
    return write_ring(tmp_path / "ring")
