from tests.ops.table import Row, bad, normal, sample, torch

IS_COSTLY = True


def pair(*shape):
    return normal(*shape), normal(*shape)


def _row(name, *samples):
    def oracle(z, *args):
        result = getattr(torch.fft, name)(torch.complex(*z) if isinstance(z, tuple) else z, *args)
        return (result.real, result.imag) if result.is_complex() else result

    return Row(f"fft.{name}", oracle, *samples)


ROWS = [
    _row(
        "fft",
        sample(pair(2, 67)),
        sample(normal(130, 2), 134, 0, "ortho"),
        bad(ValueError, "pair of one shape", (normal(2), normal(3))),
        bad(ValueError, "one point or more", normal(2), 0),
        bad(ValueError, "norm is", normal(2), norm="unit"),
    ),
    _row("ifft", sample(pair(100), 96), sample(normal(1))),
    _row("rfft", sample(normal(7, 2), 9, 0, "forward"), bad(TypeError, "needs a real array", pair(2))),
    _row("irfft", sample(pair(2, 5)), sample(pair(5), 7), sample(pair(3), 11, -1, "forward")),
    _row("fft2", sample(normal(2, 3, 4))),
    _row("ifft2", sample(pair(3, 4), (4, 3))),
    _row("rfft2", sample(normal(3, 2, 4), None, (2, 0))),
    _row("irfft2", sample(pair(3, 4), (3, 7))),
    _row("fftn", sample(pair(2, 3, 2))),
    _row("ifftn", sample(pair(2, 3, 2), (2, 3), None, "ortho")),
    _row("rfftn", sample(normal(2, 3, 4))),
    _row("irfftn", sample(pair(2, 3, 3))),
    _row("fftshift", sample(pair(3, 4))),
    _row("ifftshift", sample(normal(3, 5), 1)),
    Row("fft.fftfreq", lambda n, d: torch.fft.fftfreq(n).double() / d, sample(5, normal())),
    Row("fft.rfftfreq", lambda n, d: torch.fft.rfftfreq(n).double() / d, sample(6, normal())),
]
