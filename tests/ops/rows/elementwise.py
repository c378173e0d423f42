import numpy as np

from tests.ops.table import Row, bad, booleans, integers, normal, sample, torch, uniform


def same_name(name):
    return lambda *args, **kwargs: getattr(torch, name)(*args, **kwargs)


def unary(name, low=-3, high=3, oracle=None, *more):
    return Row(
        name,
        oracle or same_name(name),
        sample(uniform(low, high, 2, 1, 5)),
        sample(uniform(low, high)),
        sample(normal(0, 2)),
        *more,
    )


def smooth(name, low=-3, high=3, oracle=None):
    return unary(name, low, high, oracle, bad(TypeError, "needs a float tensor, but got int32[2]", integers(1, 3, 2)))


def binary(name, oracle=None, *more, low=-3):
    """The second operand stays away from 0, so that it can divide."""
    oracle = oracle or same_name(name)
    return Row(
        name,
        lambda a, b, **options: oracle(*(_like(x, y) for x, y in [(a, b), (b, a)]), **options),
        sample(uniform(low, 3, 2, 1, 3), uniform(0.5, 2, 4, 1)),
        sample(uniform(low, 3), uniform(-2, -0.5, 3)),
        sample(uniform(low, 3, 3), 1.5),
        sample(2, uniform(0.5, 2, 3)),
        sample(normal(0, 3), normal(3)),
        *more,
        bad(ValueError, "float32[2] and float32[3] do not broadcast", normal(2), normal(3)),
        bad(TypeError, "one dtype, but got float32[2] and int32[2]", normal(2), integers(1, 3, 2)),
    )


def _like(x, other):
    return x if torch.is_tensor(x) else torch.tensor(x, dtype=other.dtype)


def logical(name):
    return Row(name, same_name(name), sample(booleans(4, 1), booleans(5)), sample(np.array([0.0, 2]), booleans(3, 2)))


def whole_numbers():
    return sample(np.arange(-7, 8).reshape(-1, 1), np.array([-3, -1, 2, 5]))


def ties():
    return sample(np.array([1.0, 2, 3]), np.array([[2.0], [3]]))


def not_finite():
    return sample(np.array([np.nan, np.inf, -np.inf, 1]))


def comparison(name, oracle=None):
    unordered = sample(np.array([np.nan, np.inf, 1]), np.array([[np.nan], [np.inf], [1]]))
    return binary(name, oracle, ties(), whole_numbers(), unordered, sample(booleans(4, 1), booleans(4)))


def extreme(name):
    return binary(name, None, ties(), whole_numbers(), bad(ValueError, "'split' or 'both'", normal(2), 1, ties="first"))


def rounding(name):
    return unary(name, -3, 3, None, sample(np.arange(-6, 7) / 2), sample(integers(-3, 3, 4)))


ROWS = [
    binary("add", None, whole_numbers(), sample(normal(3), booleans(3))),
    binary("sub", None, whole_numbers(), bad(TypeError, "cast that tensor to a float", integers(0, 3, 2), 0.5)),
    binary("mul", None, whole_numbers(), sample(normal(3), booleans(3))),
    binary("div", None, bad(TypeError, "use `//`", integers(1, 3, 2), 2)),
    binary("fmod", None, whole_numbers()),
    binary("mod", same_name("remainder"), whole_numbers()),
    binary("floor_divide", lambda a, b: torch.floor_divide(a.detach(), b.detach()), whole_numbers()),
    binary(
        "pow",
        None,
        *[sample(uniform(-2, -0.5, 3), exponent) for exponent in (0, 1, 2, 3, 7, -1, -2, 9.0)],
        sample(integers(-4, 4, 5), 5),
        bad(TypeError, "needs a float tensor", integers(1, 3, 2), -1),
        low=0.25,
    ),
    binary("logaddexp", None, ties()),
    binary("hypot"),
    binary("arctan2", None, sample(np.array([-2.0, -1, 0, 1, 2]), np.array([[-1.0], [1]]))),
    extreme("maximum"),
    extreme("minimum"),
    comparison("equal", same_name("eq")),
    *map(comparison, ["not_equal", "greater", "greater_equal", "less", "less_equal"]),
    *map(logical, ["logical_and", "logical_or", "logical_xor"]),
    Row("logical_not", same_name("logical_not"), sample(booleans(5)), sample(np.array([0.0, 0.5]))),
    *[unary(name, -3, 3, None, sample(integers(-3, 3, 6))) for name in ("neg", "abs", "sign", "square")],
    *map(rounding, ["floor", "ceil", "trunc"]),
    unary("round", -3, 3, None, sample(np.arange(-6, 7) / 2), sample(uniform(-9, 9, 6), decimals=1)),
    *[unary(name, -3, 3, None, not_finite(), sample(integers(0, 3, 2))) for name in ("isnan", "isinf", "isfinite")],
    Row(
        "nan_to_num",
        same_name("nan_to_num"),
        not_finite()._replace(kwargs={"nan": 2.0, "posinf": 3.0, "neginf": -4.0}),
        sample(normal()),
    ),
    *map(smooth, ["exp", "exp2", "expm1", "erf", "erfc", "sin", "cos", "arctan", "sinh", "cosh", "tanh", "arcsinh"]),
    *[smooth(name, 0.1, 4) for name in ("log", "log2", "log10", "sqrt", "rsqrt", "reciprocal")],
    *[smooth(name, -0.95, 0.95) for name in ("log1p", "tan", "arcsin", "arccos", "arctanh")],
    smooth("arccosh", 1.1, 5),
    smooth("cbrt", oracle=lambda x: x.sign() * x.abs() ** (1 / 3)),
    Row(
        "clip",
        same_name("clip"),
        sample(normal(3, 4), uniform(-1, 0, 4), uniform(0, 1, 3, 1)),
        sample(np.array([-2.0, -1, 0, 1, 2]), -1, 1),
        sample(normal(4), max=0.25),
        sample(normal(), min=-5),
        sample(normal(4), 1, -1),
        sample(integers(-5, 5, 6), -2, 2),
        bad(TypeError, "cast that tensor to a float", integers(0, 3, 2), 0.5),
    ),
    Row(
        "where",
        same_name("where"),
        sample(booleans(2, 1, 3), normal(4, 1), normal(3)),
        sample(booleans(4), normal(), 2),
        sample(booleans(4), integers(0, 9, 4), -1),
        bad(ValueError, "do not broadcast", booleans(2), normal(3), 0),
    ),
]
