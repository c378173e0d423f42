"""What the op table cannot show of `ops.linalg` and `ops.fft`: hard matrices, memory and work."""

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops
from pag_ipu.ops import linalg

rng = np.random.default_rng(0)
N = 33


def hard_matrices():
    q = np.linalg.qr(rng.normal(size=(N, N)))[0]
    spectra = [rng.normal(size=N), np.logspace(0, -12, N), np.arange(N) // 11 - 1.0, np.ones(N)]
    stack = [q * values @ q.T for values in spectra]
    return np.float32([*stack, stack[0] * 1e30, stack[0] * 1e-30, np.ones((N, N)), np.zeros((N, N)), np.eye(N)])


@pytest.mark.slow
def test_jacobi_on_repeated_graded_and_deficient_spectra():
    a = hard_matrices()
    (w, v), (u, s, vh) = pag.compile(lambda a: (linalg.eigh(a), linalg.svd(a[..., :20])))(a)
    size = np.maximum(np.linalg.norm(a.astype(float), 2, (1, 2)), 1e-35)[:, None]
    errors = [
        (w - np.linalg.eigvalsh(a.astype(float))) / size,
        (s - np.linalg.svd(a[..., :20].astype(float), compute_uv=False)) / size,
        (v * w[:, None] @ v.swapaxes(1, 2) - a) / size[..., None],
        (u[..., :20] * s[:, None] @ vh - a[..., :20]) / size[..., None],
        *[x @ x.swapaxes(1, 2) - np.eye(x.shape[1]) for x in (v, u, vh)],
    ]
    assert max(np.abs(error).max() for error in errors) < 2 * N * np.finfo(np.float32).eps


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cholesky", "lu", "qr", "eigh", "svd", "inv"])
def test_a_gradient_keeps_no_steps(name):
    def total(a):
        results = getattr(linalg, name)(a)
        return sum(ops.sin(x).sum() for x in (results if isinstance(results, tuple) else [results]))

    a = pag.ArraySpec((256, 192 if name in ("lu", "qr", "svd") else 256))
    assert pag.compile(pag.grad(total)).report(a).peak_bytes[0] < 40 * 4 * 256**2


def test_a_prime_length_costs_about_what_its_neighbour_does():
    prime, even = (pag.compile(ops.fft.rfft).report(pag.ArraySpec((n,))) for n in (65521, 65536))
    assert prime.peak_bytes[0] < 10 * even.peak_bytes[0] and sum(prime.flops.values()) < 10 * sum(even.flops.values())
