"""Type inference: PopXL itself says what an op gives, in a graph that nothing calls, and the answer is kept."""

from __future__ import annotations

from typing import Any, Hashable

import numpy as np

from pag_ipu.backend import ipu_of, popxl
from pag_ipu.core.definition import Definition
from pag_ipu.core.lowering import as_list, beside_sequence, once
from pag_ipu.core.origin import placed, restoring
from pag_ipu.core.record import Node, Spec

_MOST_KEPT = 1 << 15
_known: dict[Hashable, Any] = {}


def inferred(node: Node) -> Any:
    """The `Spec` of a node's result, or a list of them."""
    # PopXL refuses inputs on several IPUs, for most ops.
    if node.primitive.users_calls or len({value.ipu for value in node.inputs} - {None}) > 1:
        return _asked(node)
    types = [(value.shape, value.dtype.name) for value in node.inputs]
    key = (node.primitive, popxl.gir().replication_factor, hashable(node.params), *types)
    specs = _known.get(key)
    if specs is None:
        if len(_known) >= _MOST_KEPT:
            _known.clear()
        specs = _known[key] = _asked(node)
    return specs


def _asked(node: Node) -> Any:
    with restoring(once("sketches", lambda: popxl.gir().create_empty_graph("sketches"))), beside_sequence():
        tensors = []
        for value in node.inputs:
            with placed(value.ipu):
                tensors.append(popxl.ops.init(value.shape, value.dtype, init_type="undef"))
        return specs_of(node.primitive.emit(*tensors, **node.params), node.primitive)


def specs_of(emitted: Any, primitive: Definition) -> Any:
    """Our own ops leave their results on the IPU that they are made on, so only a user's have one here."""
    specs = [Spec(tuple(x.shape), x.dtype, ipu_of(x) if primitive.users_calls else None) for x in as_list(emitted)]
    return specs if emitted is None or isinstance(emitted, (tuple, list)) else specs[0]


def hashable(param: Any) -> Any:
    """A key that is equal for two of a node's params only if they build the same ops."""
    kind = type(param)
    if kind is int or kind is str:
        return param
    if isinstance(param, dict):
        return tuple([(key, hashable(x)) for key, x in param.items()])
    if isinstance(param, (tuple, list)):
        return (kind, *map(hashable, param))
    if isinstance(param, (np.ndarray, np.generic, float)):
        array = np.asarray(param)
        return kind, array.shape, array.dtype, array.tobytes()
    try:
        hash(param)
    except TypeError:
        return object()  # It may have changed since the last call, so it equals nothing.
    return kind, param
