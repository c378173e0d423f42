"""Fit the report's cycles for a product to Graphcore's own figures, and give the error on cases left out of the fit.

    python scripts/calibrate_estimates.py tests/benchmark_results.csv [tests/CMakeLists.txt]

Both files are in graphcore/poplibs, on its branch sdk-release-2.0. The second has the shapes of the convolutions.
The figures are those of the IPU Model, and not timings.
"""

from __future__ import annotations

import argparse
import csv
import math
import re
from pathlib import Path
from typing import Iterator, NamedTuple

import numpy as np

from pag_ipu.runtime.report.chips import PRODUCT_CYCLES, product_terms

FITTED = ("gemm", "fc")


class Case(NamedTuple):
    family: str
    cycles: int
    terms: np.ndarray


def read_cycles(path: Path) -> dict[str, int]:
    """A row begins with a target, a configuration, a name and its cycles. An extract may leave out the first two."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = [row[2:] if row[:1] == ["IpuModel2"] else row for row in csv.reader(file)]
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].strip().isdigit()}


def products(cycles: dict[str, int]) -> Iterator[Case]:
    """A name holds the sizes. All but the `gemm` cases work a product and both its gradients."""
    for name, count in cycles.items():
        found = re.fullmatch(r"(gemm|fc|bert)_(?:[a-z]+\d?_)?(\d+(?:[x_]\d+){2,3})(_half|_float)?", name)
        if found:
            flops = 2 * math.prod(map(int, re.findall(r"\d+", found[2])))
            terms = product_terms(flops, 4 if found[3] == "_float" else 2)
            yield Case(found[1], count, np.multiply(terms, 1 if found[1] == "gemm" else 3))


def convolutions(cycles: dict[str, int], listing: str) -> Iterator[Case]:
    for name, words in re.findall(r"add_conv_benchmark\(NAME (\S+)\s+PARAMS([^)]*)\)", listing):
        given = {key: np.array(re.findall(r"\d+", text), int) for key, text in re.findall(r"--(\S+?)[ =](\S+)", words)}
        if name in cycles:
            padding = 2 * given.get("padding", 0) + given.get("padding-lower", 0) + given.get("padding-upper", 0)
            kernel = given.get("kernel-size", 1)
            places = (given["field"] + padding - kernel) // given.get("stride", 1) + 1
            counts = [given.get(key, 1) for key in ("batch-size", "conv-groups", "input-channels", "output-channels")]
            flops = 2 * math.prod(int(np.prod(each)) for each in [places * kernel, *counts])
            yield Case("conv", cycles[name], np.multiply(product_terms(flops, 2), 3))


def fit(cases: list[Case]) -> np.ndarray:
    """By least squares of the relative error."""
    return np.linalg.lstsq([case.terms / case.cycles for case in cases], np.ones(len(cases)), rcond=None)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("shapes", type=Path, nargs="?")
    arguments = parser.parse_args()
    cycles = read_cycles(arguments.results)
    cases = [*products(cycles), *convolutions(cycles, arguments.shapes.read_text() if arguments.shapes else "")]
    fitted = [case for case in cases if case.family in FITTED]
    if len(fitted) < len(PRODUCT_CYCLES):
        parser.error(f"{arguments.results} has {len(fitted)} gemm and fc cases, which are too few to fit")
    print("fitted:", ", ".join(f"{number:.4g}" for number in fit(fitted)), f"(the report has {PRODUCT_CYCLES})")
    for family in dict.fromkeys(case.family for case in cases):
        errors = [abs(case.terms @ PRODUCT_CYCLES / case.cycles - 1) for case in cases if case.family == family]
        role = "fitted" if family in FITTED else "left out"
        print(f"{family}: {len(errors)} cases, {role}; error {np.median(errors):.1%} median, {max(errors):.1%} worst")


if __name__ == "__main__":
    main()
