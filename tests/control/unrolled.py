"""Control flow written out step by step, which is what the real thing must equal."""

import numpy as np
import optree

import pag_ipu as pag
from pag_ipu import ops


def scan(body, init, xs=None, length=None, reverse=False, **memory):
    length = len(optree.tree_leaves(xs)[0]) if length is None else length
    carry, ys = init, [None] * length
    for step in range(length)[:: -1 if reverse else 1]:
        carry, ys[step] = body(optree.tree_map(ops.identity, carry), optree.tree_map(lambda x, at=step: x[at], xs))
    return carry, optree.tree_map(lambda *rows: ops.stack(rows), *ys)


def cond(pred, then_fn, else_fn, *args):
    return _chosen(pred, *[fn(*optree.tree_map(ops.identity, args)) for fn in (then_fn, else_fn)])


def while_loop(cond_fn, body_fn, init, max_steps, **memory):
    carry, steps = init, ops.zeros((), np.int32)
    for _ in range(max_steps):
        going = cond_fn(carry)
        carry, steps = _chosen(going, (body_fn(optree.tree_map(ops.identity, carry)), steps + 1), (carry, steps))
    return carry, steps, ~cond_fn(carry)


def loop(body, init, max_steps, modes, **memory):
    carry, steps, going, rows = init, ops.zeros((), np.int32), ops.ones((), bool), []
    for _ in range(max_steps):
        new, outputs, keep_going = body(steps, optree.tree_map(ops.identity, carry))
        last = _chosen(going, outputs, last) if rows else outputs  # noqa: F821
        rows.append([ops.where(going, output, 0) for output in outputs])
        carry, steps = _chosen(going, (new, steps + 1), (carry, steps))
        going = going & keep_going
    stacks = [ops.stack(column) for column in zip(*rows)]
    outputs = [{"last": x, "all": stack, "sum": stack.sum(0)}[mode] for mode, x, stack in zip(modes, last, stacks)]
    return carry, tuple(outputs), steps, ~going


def subgraph(fn):
    return fn


checkpoint = subgraph


def _chosen(pred, first, second):
    return optree.tree_map(lambda a, b: ops.where(pred, a, b), first, second)


def derivatives(fn, primals, directions, second_order=True):
    """A scalar function's value and derivatives in every mix of modes, by name."""
    gradient = pag.grad(fn, tuple(range(len(primals))))

    def along(*points):
        return pag.jvp(fn, points, directions)[1]

    found = {"value": fn(*primals), "reverse": gradient(*primals), "forward": along(*primals)}
    if second_order:
        found["reverse over reverse"] = pag.hvp(fn, primals, directions)
        found["forward over reverse"] = pag.jvp(gradient, primals, directions)[1]
        found["reverse over forward"] = pag.grad(along, tuple(range(len(primals))))(*primals)
    return found


def assert_trees_close(found, expected, tolerance=2e-5):
    """Each leaf agrees to `tolerance` of its largest element."""
    paths, leaves, structure = optree.tree_flatten_with_path(expected)
    for path, want, got in zip(paths, leaves, structure.flatten_up_to(found)):
        want = np.asarray(want)
        assert got.shape == want.shape, path
        scale = max(1.0, np.abs(want).max(initial=0))
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale, equal_nan=False, err_msg=str(path))
