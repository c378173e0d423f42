"""`einsum` and its relatives, as batched matrix products."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Sequence

import opt_einsum

from pag_ipu.core.origin import op
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.operands import as_axes, as_float, convert, same_dtype, widen
from pag_ipu.ops.products import matmul
from pag_ipu.ops.rearrange import diagonal, expand_dims, ravel
from pag_ipu.ops.shape import reshape, sum, transpose


class Term(NamedTuple):
    """A tensor with a label for each axis."""

    x: Tensor
    labels: str

    def size(self, labels: str) -> int:
        return math.prod(self.x.shape[self.labels.index(label)] for label in labels)

    def arranged(self, *groups: str) -> Tensor:
        """With one axis for each group of labels."""
        ordered = transpose(self.x, [self.labels.index(label) for label in "".join(groups)])
        return reshape(ordered, [self.size(group) for group in groups])

    def summed_to(self, kept: str) -> Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return Term(sum(self.x, axes), "".join(label for label in self.labels if label in kept)) if axes else self


def _term(x: Tensor, labels: str, sizes: dict[str, int]) -> Term:
    """An operand with its broadcast axes dropped and its diagonals taken."""
    whole = [label for label, size in zip(labels, x.shape) if size == sizes[label]]
    x = reshape(x, [sizes[label] for label in whole])
    for label in labels:
        while whole.count(label) > 1:
            first = whole.index(label)
            second = whole.index(label, first + 1)
            x = diagonal(x, 0, first, second)
            whole = [other for axis, other in enumerate(whole) if axis not in (first, second)] + [label]
    return Term(x, "".join(whole))


def _contract(a: Term, b: Term, kept: str) -> Term:
    a, b = a.summed_to(kept + b.labels), b.summed_to(kept + a.labels)
    batch = "".join(label for label in a.labels if label in b.labels and label in kept)
    inner = "".join(label for label in a.labels if label not in kept)
    rows = "".join(label for label in a.labels if label not in b.labels)
    columns = "".join(label for label in b.labels if label not in a.labels)
    leading = [batch] if batch else []
    left, right = a.arranged(*leading, rows, inner), b.arranged(*leading, inner, columns)
    shape = [a.size(label) for label in batch + rows] + [b.size(label) for label in columns]
    return Term(reshape(matmul(left, right) if inner else left * right, shape), batch + rows + columns)


@op
def einsum(subscripts: str, *operands: Any) -> Tensor:
    """`np.einsum`, as matrix products in the order that `opt_einsum` finds cheapest."""
    if not isinstance(subscripts, str) or not operands:
        raise TypeError(f"needs a string such as 'ij,jk->ik' and then the operands, but got {subscripts!r} first")
    tensors = same_dtype(*operands)
    try:
        path, plan = opt_einsum.contract_path(subscripts, *[x.shape for x in tensors], shapes=True)
        for x, labels in zip(tensors, plan.input_subscripts.split(",")):
            if len(set(zip(labels, x.shape))) > len(set(labels)):
                raise ValueError("the axes of a diagonal must have one length")
    except (ValueError, IndexError) as error:
        found = ", ".join(str(x._value) for x in tensors)
        raise ValueError(f"{subscripts!r} does not fit {found}: {error}") from None
    inputs, output = plan.input_subscripts.split(","), plan.output_subscript
    terms = [_term(x, labels, plan.size_dict) for x, labels in zip(tensors, inputs)]

    everywhere = "".join(term.labels for term in terms) + output
    if len(terms) > 2 or any(everywhere.count(label) == 1 for label in everywhere):
        # What lies between two steps may overflow float16 although the result fits.
        terms = [Term(widen(term.x), term.labels) for term in terms]
    for step in path:
        chosen = [terms[position] for position in step]
        terms = [term for position, term in enumerate(terms) if position not in step]
        while len(chosen) > 1:
            a, b, *rest = chosen
            chosen = [_contract(a, b, "".join(term.labels for term in terms + rest) + output), *rest]
        terms += chosen
    result = terms[0].summed_to(output).arranged(*output)
    return convert(result, tensors[0].dtype) if tensors[0].dtype.is_floating_point else result


@op
def tensordot(a: Any, b: Any, axes: int | Sequence[Any] = 2) -> Tensor:
    """The sum of products over the last `axes` axes of `a` and the first of `b`, or over a pair of lists of axes."""
    a, b = map(as_float, same_dtype(a, b))
    of_a, of_b = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    of_a, of_b = as_axes(of_a, a.ndim), as_axes(of_b, b.ndim)
    if [a.shape[axis] for axis in of_a] != [b.shape[axis] for axis in of_b]:
        raise ValueError(f"axes {of_a} of {a._value} and {of_b} of {b._value} must have the same lengths")
    left = "".join(map(opt_einsum.get_symbol, range(a.ndim)))
    right = "".join(opt_einsum.get_symbol(of_a[of_b.index(i)] if i in of_b else a.ndim + i) for i in range(b.ndim))
    return _contract(Term(a, left), Term(b, right), "".join(set(left) ^ set(right))).x


@op
def dot(a: Any, b: Any) -> Tensor:
    """`np.dot`: the sum over the last axis of `a` and the last but one of `b`. With a scalar it is `a * b`."""
    a, b = same_dtype(a, b)
    return tensordot(a, b, (-1, max(b.ndim - 2, 0))) if a.ndim and b.ndim else a * b


@op
def outer(a: Any, b: Any) -> Tensor:
    """The product of each element of `a` with each of `b`, of shape `(a.size, b.size)`."""
    a, b = same_dtype(a, b)
    return expand_dims(ravel(a), 1) * ravel(b)
