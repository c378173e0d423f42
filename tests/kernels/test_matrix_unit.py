"""Products on AMX. A CPU without it runs the same kernel, with vector code in place of the unit's instructions."""

import weakref

import jax
import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu.emulator.xla.kernels import matrix_unit
from pag_ipu.emulator.xla.kernels.native import launch, machine

pytestmark = pytest.mark.emulator_only("the kernels are the emulator's")

TILES = weakref.WeakKeyDictionary()


def modelled_unit(code, instruction, *tiles, at=None, stride=16):
    """As Intel's manual defines them, for tiles of 16 rows of 64 bytes."""
    if instruction == "ldtilecfg":
        TILES[code] = code.scratch(8 * 256)
    for row in code.loop(0, 16) if tiles else ():
        own, *operands = (TILES[code] + tile * 256 for tile in tiles)
        own += row * 16
        if instruction == "tilezero":
            own.store(0.0)
        elif instruction.startswith("tileloadd"):
            own.store((at + row * stride).load())
        elif instruction == "tilestored64":
            (at + row * stride).store(own.load())
        else:
            assert instruction == "tdpbf16ps"
            even, odd = code.variable(), code.variable()
            for k in code.loop(0, 16):
                pairs = (operands[0] + (row * 16 + k)).broadcast(), (operands[1] + k * 16).load()
                for total, shift in ((even, 16), (odd, 0)):
                    a, b = ((x.viewed_as(code.integers) << shift & -(1 << 16)).viewed_as(code.floats) for x in pairs)
                    total.set(code.fma(a, b, total))
            own.store(own.load() + (even + odd))


@pytest.fixture
def products(monkeypatch):
    if not matrix_unit.suits(64, 64, 64):
        wide = machine.host()._replace(lanes=16)
        monkeypatch.setattr(machine, "host", lambda: wide)
        monkeypatch.setattr(matrix_unit, "_unit", modelled_unit)
        monkeypatch.setattr(matrix_unit, "suits", lambda *sizes: True)
    calls, multiply = [], matrix_unit.multiply
    monkeypatch.setattr(matrix_unit, "multiply", lambda *args: calls.append(args) or multiply(*args))
    monkeypatch.setenv("PAG_IPU_KERNELS", "1")

    def run(function, *arguments):
        calls.clear()
        results = pag.compile(function)(*arguments)
        assert len(calls) == len(results)
        return results

    return run


def test_odd_sizes_and_every_transposition_are_as_accurate_as_float32(products):
    rng = np.random.default_rng(0)
    shapes = [((131, 277), (277, 67)), ((547, 65), (65, 529)), ((2, 1, 65, 97), (3, 97, 64))]
    pairs = [[(rng.normal(size=s) * 2.0 ** rng.integers(-3, 4, s)).astype(np.float32) for s in each] for each in shapes]
    turned = [[np.ascontiguousarray(x.swapaxes(-1, -2)) for x in pair] for pair in pairs]

    def every_way(pairs, turned):
        ways = [[(x, y.swapaxes(-1, -2)) for x, y in zip(*both)] for both in zip(pairs, turned)]
        return [a @ b for lefts, rights in ways for a in lefts for b in rights]

    for place, found in enumerate(products(every_way, pairs, turned)):
        a, b = (x.astype(float) for x in pairs[place // 4])
        error = (found - a @ b) / (abs(a) @ abs(b))
        # Without any one of the six products, it is over 2**-21.
        assert np.sqrt(np.mean(error**2)) < 2**-24


def test_no_bit_is_lost_and_no_infinity_or_nan_is_made_or_dropped(products):
    rng, largest = np.random.default_rng(0), np.finfo(np.float32).max
    x = (rng.uniform(1, 2, (128, 128)) * rng.choice([-1, 1], 128) * 2.0 ** rng.integers(-100, 127, 128)).astype("f")
    x[0, :2] = largest, -largest
    a, b = np.float32(rng.integers(-3, 4, (2, 128, 128)))
    a[1, 1], a[2, 2], a[3, 3], a[4, 4:6] = np.inf, -np.inf, np.nan, np.inf
    b[1, 1], b[7, 7], b[8, 8] = -np.inf, np.inf, np.nan
    left, right, special = products(lambda x, one, a, b: [x @ one, one @ x, a @ b], x, np.eye(128), a, b)
    np.testing.assert_array_equal([left, right], [x, x])
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(special, (a[..., None] * b).sum(1))


@pytest.mark.skipif("x86" not in machine.host().triple, reason="it needs LLVM's x86 target")
def test_the_code_compiles_for_the_unit():
    xeon = machine.describe(machine.host().triple, "sapphirerapids", "+avx512f,+amx-tile,+amx-bf16")
    sizes = jax.tree.structure(matrix_unit._Sizes(*range(8), [0] * 3, []))
    source, _ = launch.source(xeon, matrix_unit._matrix_unit, 2, 1, sizes, {"turns": (True, False)})
    module, target = machine.optimised(source, xeon)
    assembly = target.emit_assembly(module)
    assert [assembly.count(name) for name in ("ldtilecfg", "tdpbf16ps", "tilerelease")] == [1, 24, 1]
