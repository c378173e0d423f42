"""Models of real sizes are planned, from shapes alone, as well as docs/planning.md says."""

import bert
import llama
import pytest

from pag_ipu.emulator.popxl._analysis import called_graphs
from pag_ipu.runtime.report import chips
from tests.counting import Count

pytestmark = [pytest.mark.slow, pytest.mark.emulator_only("it counts the emulator's ops")]


def test_bert_large_is_quicker_than_in_graphcores_layout():
    report = bert.planned()
    assert Count(report.ir).peak < chips.WELL_FILLED
    assert report.step_time() < 0.95 * bert.report_on(bert.BY_HAND).step_time()


@pytest.mark.parametrize("name, tokens_a_second", [("1b", 100_000), ("7b", 8_000)])
def test_llamas(name, tokens_a_second):
    report = llama.planned(llama.MODELS[name])
    assert Count(report.ir).peak < chips.WELL_FILLED
    assert llama.BATCH * llama.LENGTH / report.step_time() > tokens_a_second
    if report.plan.phased:
        # Like phases share their code, which one IPU could not hold for each layer.
        assert sum(op.kind == "matmul" for graph in called_graphs(report.ir) for op in graph._ops) < 500
