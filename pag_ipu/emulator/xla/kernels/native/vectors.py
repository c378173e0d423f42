"""Functions of vector registers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from .code import Code, Index, Pointer, Value, Variable

# So many terms are added plainly, before their sum is carried into a total.
RUN = 32


def lane_counts(length: int, lanes: int) -> list[tuple[int, int]]:
    """The offset and the filled lanes of each register that a row of `length` takes."""
    return [(offset, min(lanes, length - offset)) for offset in range(0, length, lanes)]


def transposed(rows: Sequence[Value]) -> list[Value]:
    """The columns of a square of registers."""
    code, half = rows[0].code, len(rows) // 2
    low = [lane // 2 + lane % 2 * code.lanes for lane in range(code.lanes)]
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:])
        rows = [code.shuffle(a, b, [pick + shift for pick in low]) for a, b in pairs for shift in (0, half)]
    return list(rows)


def pack_columns(source: Pointer, stride: int, rows: int, length: int, target: Pointer, width: int) -> None:
    """`target[k * width + j] = source[j * stride + k]` for `rows` rows of `length`, zero-filled to a whole register."""
    code = source.code
    for first, count in code.pieces(rows, code.lanes):
        for k, depth in code.pieces(length, code.lanes):
            corner, into = source + (first * stride + k), target + (k * width + first)
            square = [(corner + j * stride).load(depth) if j < count else code.lift(0) for j in range(code.lanes)]
            for step, column in enumerate(transposed(square)[:depth]):
                (into + step * width).store(column)


def carry(total: Value, run: Value) -> tuple[Value, Value]:
    """A step of Kahan summation: `total + run`, and what that lost to rounding, from which the next run starts."""
    new = total + run
    return new, total.code.select(abs(new) < math.inf, run - (new - total), 0)


def accurate_sums(
    code: Code, start: Index, stop: Index, step: int, number: int, terms: Callable[[Any], Sequence[Value]]
) -> list[Variable]:
    """`number` sums of `terms(i)` over a range, lane by lane. Their error does not grow with its length."""
    totals, runs = ([code.variable() for _ in range(number)] for _ in range(2))
    for first in code.loop(start, stop, RUN * step):
        for i in code.loop(first, code.least(first + RUN * step, stop), step):
            for run, term in zip(runs, terms(i)):
                run.set(run + term)
        if isinstance(first, int):  # There is just one run.
            return runs
        for total, run in zip(totals, runs):
            for variable, value in zip((total, run), carry(total, run)):
                variable.set(value)
    return totals


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = x.code.fma(x, total, coefficient)
    return total


def exp(x: Value) -> Value:
    """`exp(x)` to float32's accuracy. It is 0 where the result would not be a normal number."""
    code = x.code
    # Adding this rounds to a whole number, and leaves it in the low bits, with the bias of float32's exponent.
    magic = 1.5 * 2**23 + 127
    rounded = code.fma(x, 1 / math.log(2), magic)
    power = rounded - magic
    # ln 2 in two parts, the first so short that its product is exact.
    rest = code.fma(power, 0.693359375 - math.log(2), code.fma(power, -0.693359375, x))
    # In two factors, since 2**128 is not a float although what is just below it is.
    doubled = code.select(x > 0, 1.0, 0.0)
    scale = ((rounded - doubled).viewed_as(code.integers) << 23).viewed_as(code.floats)
    result = polynomial(rest, [1 / math.factorial(n) for n in range(8)]) * scale * (doubled + 1)
    return code.select(x < -87.3, 0, code.select(x > 88.8, math.inf, result))


def tanh(x: Value) -> Value:
    series = [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925, 21844 / 6081075]
    far = x.code.intrinsic("copysign", 1 - 2 / (exp(abs(x) * 2) + 1), x)
    return x.code.select(abs(x) < 0.4, x * polynomial(x * x, series), far)


def chain(derivative: Value, partial: Value) -> Value:
    """The product, but zero wherever `derivative` is, even if `partial` is NaN."""
    return derivative.code.select(derivative.equals(0), 0, derivative * partial)
