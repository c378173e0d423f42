"""Products on AMX. A CPU without it runs the same kernel, with vector code in place of the unit's instructions."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu.emulator.xla.kernels import amx_gemm
from pag_ipu.emulator.xla.kernels.native import launch, machine

pytestmark = pytest.mark.emulator_only("the kernels are the emulator's")

TILES = weakref.WeakKeyDictionary()


def flushed(x):
    return x.code.select(abs(x) < 2.0**-126, 0, x)


def modelled_unit(code, instruction, *tiles, at=None, stride=16):
    """As Intel's manual defines them, for tiles of 16 rows of 64 bytes. Subnormal operands and sums become zero."""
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
                    total.set(flushed(code.fma(flushed(a), flushed(b), total)))
            own.store(flushed(own.load() + flushed(even + odd)))


@pytest.fixture
def products(monkeypatch):
    if not amx_gemm.suits(64, 64, 64):
        wide = machine.host()._replace(lanes=16)
        monkeypatch.setattr(machine, "host", lambda: wide)
        monkeypatch.setattr(amx_gemm, "_unit", modelled_unit)
        monkeypatch.setattr(amx_gemm, "suits", lambda *sizes: True)
    calls, multiply = [], amx_gemm.multiply

    def watched(*args):
        product, is_extreme = multiply(*args)
        calls.append(args)
        # What the vector kernel would do again is spoilt, so that only the unit can pass.
        return (jnp.where(is_extreme, np.nan, product), is_extreme & False) if run.on_unit else (product, is_extreme)

    monkeypatch.setattr(amx_gemm, "multiply", watched)
    monkeypatch.setenv("PAG_IPU_KERNELS", "1")

    def run(function, *arguments, on_unit=False):
        run.on_unit = on_unit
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

    for place, found in enumerate(products(every_way, pairs, turned, on_unit=True)):
        a, b = (x.astype(float) for x in pairs[place // 4])
        error = (found - a @ b) / (abs(a) @ abs(b))
        # Without any one of the six products, it is over 2**-21.
        assert np.sqrt(np.mean(error**2)) < 2**-24


def test_the_unit_itself_loses_no_bit_up_to_the_ends_of_its_range(products):
    rng = np.random.default_rng(0)
    x = (rng.uniform(1, 2, (128, 128)) * rng.choice([-1, 0, 1], 128) * 2.0 ** rng.integers(-100, 118, 128)).astype("f")
    found = products(lambda x, one: [x @ one, one @ x], x, np.eye(128), on_unit=True)
    np.testing.assert_array_equal(found, [x, x])


def test_small_operands_keep_their_accuracy_and_an_overflow_is_an_infinity(products):
    a, b = abs(np.random.default_rng(0).normal(size=(2, 128, 128)))
    powers = [(25, 25), (19, 19), (18, 18), (-35, 30), (30, -35), (-17, -17), (-15, -15), (36, -3)]
    pairs = [(np.float32(a * 10.0**p), np.float32(b * 10.0**q)) for p, q in powers]
    # Only one row or column is extreme.
    for scale in (1e-35, -1e37):
        factors = np.where(np.arange(128) == 77, scale, 1)
        pairs += [(np.float32(a * factors[:, None]), np.float32(b)), (np.float32(a), np.float32(b * factors))]
    # XLA flushes subnormals on any CPU.
    pairs = [[np.where(abs(x) < 2.0**-126, 0, x) for x in pair] for pair in pairs]
    for found, (a, b) in zip(products(lambda pairs: [x @ y for x, y in pairs], pairs), pairs):
        with np.errstate(over="ignore"):
            np.testing.assert_allclose(found, np.float32(a.astype(float) @ b), rtol=2e-6, atol=2.0**-124)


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
    sizes = jax.tree.structure(amx_gemm._Sizes(*range(8), [0] * 3, []))
    source, _ = launch.source(xeon, amx_gemm._amx_gemm, 2, 2, sizes, {"transposes": (True, False)})
    module, target = machine.optimised(source, xeon)
    assembly = target.emit_assembly(module)
    assert [assembly.count(name) for name in ("ldtilecfg", "tdpbf16ps", "tilerelease")] == [1, 24, 1]
