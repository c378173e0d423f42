import os
import zlib

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from pag_ipu import storage

ARRAYS = {
    "turned": np.arange(6, dtype=np.float32).reshape(2, 3).T,
    "é": np.array(7, np.int64),
    "flags": np.array([True, False, True]),
    "none": np.zeros((0, 2), np.float16),
}


def test_arrays_come_back_and_the_safetensors_library_reads_them(tmp_path):
    checksum = storage.write_arrays(tmp_path / "new" / "file", ARRAYS, {"epoch": "3"})
    arrays, metadata = storage.read_arrays(tmp_path / "new" / "file", ["epoch"])
    assert (metadata["epoch"], metadata["crc32"], set(arrays)) == ("3", checksum, set(ARRAYS))
    with safe_open(tmp_path / "new" / "file", "np") as file:
        for name, expected in ARRAYS.items():
            np.testing.assert_array_equal(arrays[name], expected, strict=True)
            np.testing.assert_array_equal(file.get_tensor(name), expected, strict=True)


def test_every_flipped_bit_and_every_truncation_is_refused(tmp_path):
    path = tmp_path / "file"
    storage.write_arrays(path, {name: ARRAYS[name] for name in ("turned", "flags")}, {"epoch": "3"})
    whole = path.read_bytes()
    flips = [whole[:i] + bytes([whole[i] ^ 1 << bit]) + whole[i + 1 :] for i in range(len(whole)) for bit in range(8)]
    for damaged in [*flips, *(whole[:length] for length in range(len(whole))), whole + b" "]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            storage.read_arrays(path, ["epoch"])


def test_a_file_with_no_checksum_of_its_index_is_read_if_it_has_just_the_keys_asked_for(tmp_path):
    array = np.arange(3)
    save_file({"a": array}, tmp_path / "file", {"crc32": f"{zlib.crc32(array.tobytes()):08x}", "epoch": "3"})
    assert storage.read_arrays(tmp_path / "file", ["epoch"])[0]["a"].tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="should have .*step"):
        storage.read_arrays(tmp_path / "file", ["step"])


@pytest.mark.parametrize("arrays, metadata", [({"a": np.array(["text"])}, {}), ({}, {"epoch": 3})])
def test_what_safetensors_cannot_hold_is_refused(arrays, metadata, tmp_path):
    with pytest.raises(TypeError, match="cannot hold|strings"):
        storage.write_arrays(tmp_path / "file", arrays, metadata)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("error", [KeyboardInterrupt, PermissionError, ValueError])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(error, tmp_path):
    storage.write_text(tmp_path / "file", "old")
    with pytest.raises(error), storage.replacing(tmp_path / "file") as file:
        file.write(b"new")
        raise error
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]


def test_a_replaced_file_keeps_its_permissions_and_its_link(tmp_path):
    (tmp_path / "file").touch(0o600)
    (tmp_path / "link").symlink_to("file")
    storage.write_text(tmp_path / "link", "é")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "file").read_bytes() == "é".encode()
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600


def test_a_pipe_is_written_to_and_a_folder_is_refused(tmp_path):
    source, sink = os.pipe()
    with open(source, "rb") as reading:
        with open(sink, "wb"):
            storage.write_text(f"/dev/fd/{sink}", "report")
        assert reading.read() == b"report"
    with pytest.raises(IsADirectoryError, match="name a file"):
        storage.write_text(tmp_path, "report")
