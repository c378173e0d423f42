"""`pag-ipu selftest`: its checks, its probes and its report."""

import json
from pathlib import Path

import pytest

from pag_ipu.cli import probes, selftest
from pag_ipu.cli.main import main

pytestmark = pytest.mark.emulator_only("it knows what the emulator does")


@pytest.fixture
def run(tmp_path):
    def run(*arguments):
        status = main(["selftest", "--json", str(tmp_path / "report.json"), *arguments])
        return status, json.loads((tmp_path / "report.json").read_text())

    return run


def test_the_docs_list_the_probes():
    page = (Path(__file__).parents[2] / "docs/sdk.md").read_text(encoding="utf-8")
    table = page.partition("## Assumptions")[2].partition("\n## ")[0]
    assert [line for line in table.splitlines() if line.startswith("| `")] == [
        f"| `{name}` | {probe.subject} | {probe.assumed} | {'yes' if probe.relied_on else 'no'} |"
        for name, probe in probes.PROBES.items()
    ]


def test_a_probe_that_hangs_or_crashes_is_unsettled(run, monkeypatch):
    status, report = run("--only", "overflow", "--time-limit", "0.01")
    assert status == 0 and report["probes"][0]["observed"] == "did not end within 0.01 s"
    monkeypatch.setenv("PAG_IPU_BACKEND", "neither")
    (probe,) = run("--only", "overflow")[1]["probes"]
    assert probe["verdict"] == "unsettled" and "PAG_IPU_BACKEND is 'neither'" in probe["observed"]


def test_a_broken_assumption_fails_only_if_it_is_relied_on(run, monkeypatch):
    name = "conditional_ipu"
    for status in (0, 1):
        changed = probes.PROBES[name]._replace(assumed="something else", relied_on=bool(status))
        monkeypatch.setitem(probes.PROBES, name, changed)
        found, report = run("--only", name)
        assert (found, report["probes"][0]["verdict"]) == (status, "differs")


def test_bad_arguments_are_named(tmp_path, capsys):
    assert main(["selftest", "--device", "ipu_hw"]) == 2 and "needs the Poplar SDK" in capsys.readouterr().err
    assert main(["selftest", "--json", str(tmp_path)]) == 2 and "not a regular file" in capsys.readouterr().err


@pytest.mark.slow
def test_the_checks_pass_and_never_pass_for_hardware(run, capsys, monkeypatch):
    monkeypatch.setenv("PAG_IPU_KERNELS", "0")
    status, report = run("--only", *selftest.JOBS, "narrow_integers")
    assert status == 0 and "not an IPU" in capsys.readouterr().out and "not an IPU" in report["backend"]
    assert [check["passed"] for check in report["checks"]] == [True] * len(selftest.JOBS)
    assert report["probes"][0]["verdict"] == "agrees"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:POPXL_CACHE_DIR has a program")
def test_the_emulator_does_what_we_assume_but_where_the_docs_say(monkeypatch, tmp_path):
    monkeypatch.setenv("PAG_IPU_OVERFLOW", "clip")
    monkeypatch.setenv("POPXL_CACHE_DIR", "")  # Two probes set it.
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    agrees = {name: probe.observe("ipu_model").startswith(probe.assumed) for name, probe in probes.PROBES.items()}
    del agrees["stages_overlap"]
    assert {name for name in agrees if not agrees[name]} == {
        "cache_key",
        "conditional_by_default",
        "butterfly_groupings",
    }
