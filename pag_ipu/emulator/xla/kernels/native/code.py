"""Writes one LLVM function as Python runs. Sizes are Python ints, so loops over `range` are unrolled.

A `Value` is a 64-bit index, a condition, or a whole vector register of floats, 32-bit integers or flags.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from .machine import Machine

INDEX = "i64"


def _binary(integer: str, floating: str, swapped: bool = False) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        code, kind = self.code, self.type
        left, right = self.ref, code.lift(other, kind).ref
        name = floating if kind == code.floats else integer
        result = (code.flags if kind != INDEX else "i1") if "cmp" in name else kind
        return code.emit(result, f"{name} {kind} {right}, {left}" if swapped else f"{name} {kind} {left}, {right}")

    return apply


class Value:
    def __init__(self, code: Code, type: str, name: str) -> None:
        self.code, self.type, self._name = code, type, name

    @property
    def ref(self) -> str:
        return self._name

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    __add__ = __radd__ = _binary("add", "fadd")
    __mul__ = __rmul__ = _binary("mul", "fmul")
    __sub__, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _binary("", "fdiv"), _binary("", "fdiv", swapped=True)
    __floordiv__, __mod__, __lshift__ = _binary("udiv", ""), _binary("urem", ""), _binary("shl", "")
    __and__, __or__, __xor__ = _binary("and", ""), _binary("or", ""), _binary("xor", "")
    __rshift__ = _binary("lshr", "")
    # Each comparison is false if either side is NaN.
    __lt__, __le__ = _binary("icmp slt", "fcmp olt"), _binary("icmp sle", "fcmp ole")
    __gt__, __ge__ = _binary("icmp sgt", "fcmp ogt"), _binary("icmp sge", "fcmp oge")
    equals, differs = _binary("icmp eq", "fcmp oeq"), _binary("icmp ne", "fcmp one")

    def __neg__(self) -> Value:
        return self.code.emit(self.type, f"fneg {self}")

    def __abs__(self) -> Value:
        return self.code.intrinsic("fabs", self)

    def is_nan(self) -> Value:
        return self.code.emit(self.code.flags, f"fcmp uno {self}, {self.ref}")

    def viewed_as(self, type: str) -> Value:
        return self.code.emit(type, f"bitcast {self} to {type}")


class Variable(Value):
    """Reads as whatever it was last set to."""

    @property
    def ref(self) -> str:
        return self.code.emit(self.type, f"load {self.type}, ptr {self._name}").ref

    def set(self, value: Any) -> None:
        self.code.lines.append(f"store {self.code.lift(value, self.type)}, ptr {self._name}")

    def add(self, term: Value, count: Index) -> None:
        """Add the first `count` lanes of `term`."""
        self.set(self + self.code.select(self.code.first(count), term, 0))


Index = Value | int


class Pointer:
    """The address of a float. Adding to it counts floats. `count` lanes are touched, and the others load as 0."""

    def __init__(self, code: Code, name: str) -> None:
        self.code, self.name = code, name

    def __add__(self, offset: Index) -> Pointer:
        text = f"getelementptr float, ptr {self.name}, {self.code.lift(offset, INDEX)}"
        return Pointer(self.code, self.code.emit("ptr", text).ref)

    def load(self, count: Index | None = None) -> Value:
        code = self.code
        if count is None or count == code.lanes:
            return code.emit(code.floats, f"load {code.floats}, ptr {self.name}, align 4")
        arguments = f"ptr {self.name}, i32 4, {code.first(count)}, {code.lift(0)}"
        return code.call(code.floats, f"llvm.masked.load.v{code.lanes}f32.p0", arguments)

    def store(self, value: Any, count: Index | None = None) -> None:
        code = self.code
        if count is None or count == code.lanes:
            code.lines.append(f"store {code.lift(value)}, ptr {self.name}, align 4")
        elif count == 1:
            code.lines.append(
                f"store {code.emit('float', f'extractelement {code.lift(value)}, i32 0')}, ptr {self.name}"
            )
        else:
            arguments = f"{code.lift(value)}, ptr {self.name}, i32 4, {code.first(count)}"
            code.call("void", f"llvm.masked.store.v{code.lanes}f32.p0", arguments)

    def broadcast(self) -> Value:
        """This one float in every lane."""
        return self.code.splat(self.code.emit("float", f"load float, ptr {self.name}"))

    def index(self) -> Value:
        """This one int32."""
        return self.code.emit(INDEX, f"sext {self.code.emit('i32', f'load i32, ptr {self.name}')} to {INDEX}")

    def prefetch(self) -> None:
        """Any address will do: a prefetch never faults."""
        self.code.call("void", "llvm.prefetch.p0", f"ptr {self.name}, i32 0, i32 3, i32 1")


class Code:
    def __init__(self, machine: Machine) -> None:
        self.lanes, self.registers = machine.lanes, machine.registers
        self.floats, self.integers, self.flags = (f"<{self.lanes} x {type}>" for type in ("float", "i32", "i1"))
        self.lines: list[str] = []
        self._stack: list[str] = []
        self._numbers = itertools.count()

    def body(self) -> str:
        return "\n".join([*self._stack, *self.lines, "ret void"])

    def emit(self, type: str, instruction: str) -> Value:
        name = f"%v{next(self._numbers)}"
        self.lines.append(instruction if type == "void" else f"{name} = {instruction}")
        return Value(self, type, name)

    def call(self, type: str, function: str, arguments: str) -> Value:
        # LLVM's parser declares an intrinsic by itself.
        return self.emit(type, f"call {type} @{function}({arguments})")

    def intrinsic(self, name: str, *operands: Any) -> Value:
        return self.call(self.floats, f"llvm.{name}.v{self.lanes}f32", ", ".join(str(self.lift(x)) for x in operands))

    def lift(self, x: Any, type: str | None = None) -> Value:
        """`x`, or a constant of `type`, by default floats, if it is a Python number."""
        if isinstance(x, Value):
            return x
        if type in (None, self.floats):
            single = struct.unpack("f", struct.pack("f", x))[0]
            return Value(self, self.floats, f"splat (float 0x{struct.pack('>d', single).hex()})")
        return Value(self, type, f"splat (i32 {x})" if type == self.integers else str(x))

    def vector(self, type: str, elements: Sequence[int]) -> Value:
        return Value(self, f"<{len(elements)} x {type}>", f"<{', '.join(f'{type} {x}' for x in elements)}>")

    def first(self, count: Index) -> Value:
        """Flags that are set in the first `count` lanes."""
        if isinstance(count, Value):
            return self.vector("i32", range(self.lanes)) < self.splat(count)
        return self.vector("i1", [int(lane < count) for lane in range(self.lanes)])

    def shuffle(self, a: Value, b: Value, picks: Sequence[int]) -> Value:
        return self.emit(a.type, f"shufflevector {a}, {b}, {self.vector('i32', picks)}")

    def splat(self, scalar: Value) -> Value:
        """A float in every lane, or an index as 32-bit integers."""
        if scalar.type == INDEX:
            scalar = self.emit("i32", f"trunc {scalar} to i32")
        kind = f"<{self.lanes} x {scalar.type}>"
        single = self.emit(kind, f"insertelement {kind} poison, {scalar}, i32 0")
        return self.shuffle(single, single, [0] * self.lanes)

    def total(self, x: Value) -> Value:
        """The sum of the lanes, in every lane."""
        return self._across_lanes(x, Value.__add__)

    def largest(self, x: Value) -> Value:
        return self._across_lanes(x, lambda a, b: self.intrinsic("maximum", a, b))

    def _across_lanes(self, x: Value, combine: Callable[[Value, Value], Value]) -> Value:
        for bit in range(self.lanes.bit_length() - 1):
            x = combine(x, self.shuffle(x, x, [lane ^ 1 << bit for lane in range(self.lanes)]))
        return x

    def fma(self, a: Any, b: Any, c: Any) -> Value:
        return self.intrinsic("fmuladd", a, b, c)

    def select(self, condition: Value, a: Any, b: Any) -> Value:
        kind = next((x.type for x in (a, b) if isinstance(x, Value)), self.floats)
        return self.emit(kind, f"select {condition}, {self.lift(a, kind)}, {self.lift(b, kind)}")

    def least(self, a: Index, b: Index) -> Any:
        return min(a, b) if isinstance(a, int) and isinstance(b, int) else self.select(a < b, a, b)  # type: ignore[arg-type]

    def _allocate(self, what: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._stack.append(f"{name} = alloca {what}, align 64")
        return name

    def variable(self, initial: Any = 0.0) -> Variable:
        initial = self.lift(initial)
        variable = Variable(self, initial.type, self._allocate(initial.type))
        variable.set(initial)
        return variable

    def scratch(self, floats: int) -> Pointer:
        """Memory on the thread's stack."""
        return Pointer(self, self._allocate(f"[{floats} x float]"))

    @contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        label = f"b{next(self._numbers)}"
        flag = condition if isinstance(condition, Value) else f"i1 {int(condition)}"
        self.lines += [f"br {flag}, label %{label}, label %{label}.end", f"{label}:"]
        yield
        self.lines += [f"br label %{label}.end", f"{label}.end:"]

    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Any]:
        """A loop at run time: the body of a Python `for` over this is run once, to write the loop's body."""
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and stop - start <= step:
            yield from range(start, stop, step)
            return
        counter, label = self.variable(self.lift(start, INDEX)), f"b{next(self._numbers)}"
        self.lines += [f"br label %{label}", f"{label}:"]
        index = Value(self, INDEX, counter.ref)
        with self.when(index < stop):
            yield index
            counter.set(index + step)
            self.lines += [f"br label %{label}", f"{label}.unreached:"]

    def pieces(self, total: Index, size: int, start: Index = 0, stop: Index | None = None) -> Iterator[tuple[Any, Any]]:
        """The offset and the length of each piece of `range(total)`, from the one at `start` up to `stop`.

        The body is written twice if the last piece may be short. Its length is a Python int if `total` is.
        """
        whole = total - total % size
        for offset in self.loop(start, whole if stop is None else self.least(stop, whole), size) if whole else ():
            yield offset, size
        if whole < total:
            with self.when(whole < total), self.when(stop is None or stop > whole):
                yield whole, total - whole
