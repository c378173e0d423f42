"""Every op against its float64 oracle. The fast run takes each row's first sample, and the slow run the rest."""

import functools
import operator
import re
from pathlib import Path

import pytest

import pag_ipu as pag
from pag_ipu import ops
from tests.ops import harness, table

FAMILIES = table.families()
ROWS = [row for module in FAMILIES.values() for row in module.ROWS]
ELSEWHERE = {name: test for module in FAMILIES.values() for name, test in getattr(module, "ELSEWHERE", {}).items()}
NAMES = [*ops.__all__, *[f"{part}.{name}" for part in ("fft", "linalg") for name in getattr(ops, part).__all__]]
CASES_PER_GRAPH = 8


def _parameters():
    for family, module in FAMILIES.items():
        by_row = [harness.cases_of(row) for row in module.ROWS]
        first, rest = [cases[0] for cases in by_row], [case for cases in by_row for case in cases[1:]]
        parts = [(first, ()), (rest, pytest.mark.slow)]
        if getattr(module, "IS_COSTLY", False):
            parts = [(first + rest, [pytest.mark.slow, pytest.mark.exhaustive])]
            results = functools.lru_cache(None)(functools.partial(harness.run_first_order, first))
            for position, case in enumerate(first):
                label = f"{family}-{case.label}-first-order"
                yield pytest.param(case, "float32", results, position, id=label, marks=pytest.mark.slow)
        for dtype in ("float32", "float16"):
            for cases, marks in parts:
                for start in range(0, len(cases), CASES_PER_GRAPH):
                    batch = cases[start : start + CASES_PER_GRAPH]
                    results = functools.lru_cache(None)(functools.partial(harness.run, batch, dtype))
                    for position, case in enumerate(batch):
                        label = f"{family}-{case.label}-{dtype}"
                        yield pytest.param(case, dtype, results, position, id=label, marks=marks)


@pytest.mark.parametrize("case, dtype, results, position", list(_parameters()))
def test_value_and_derivatives(case, dtype, results, position):
    harness.compare(case, dtype, results()[position])


@pytest.mark.parametrize(
    "row, sample", [pytest.param(row, each, id=f"{row.name}-{each.words}") for row in ROWS for each in row.bad_samples]
)
def test_bad_input_names_the_op_and_the_line(row, sample):
    with pytest.raises(sample.error, match=re.escape(sample.words)) as caught:
        pag.compile(lambda tensors: sample.apply(row.call, tensors))(sample.arrays)
    assert re.fullmatch(rf"(?s){row.name.split('.')[-1]}: .* \(at .*tests.ops.*\.py:\d+\)", str(caught.value))


def test_every_public_op_has_a_row_or_a_named_test():
    assert sorted(set(NAMES) - {row.name for row in ROWS} - set(ELSEWHERE)) == []


def test_every_public_op_has_a_docstring():
    assert [name for name in NAMES if not operator.attrgetter(name)(ops).__doc__] == []


@pytest.mark.parametrize("name", ELSEWHERE)
def test_the_named_test_exists_and_its_file_uses_the_op(name):
    path, test = ELSEWHERE[name].split("::")
    source = (Path(__file__).parents[2] / path).read_text()
    assert f"def {test}(" in source and name in source
