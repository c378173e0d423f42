"""Everything that making a `Session` refuses."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ._analysis import Summary, Transfers, called_graphs, real_writes
from ._ordering import check_ordering
from .errors import popart_exception
from .tensor import Constant, Variable

if TYPE_CHECKING:
    from ._program import Op
    from .graph import Graph
    from .ir import Ir
    from .streams import Stream

# A shard's element order is opaque on an IPU, so ops that depend on positions have no defined result.
_POSITIONAL = frozenset(
    {"slice", "subsample", "split", "gather", "dynamic_slice", "dynamic_update", "matmul", "cumsum", "argmax", "argmin"}
)

_SIGNED = ("float16", "float32", "int32")
_WORDS = (*_SIGNED, "uint32")
_MOVABLE = (*_WORDS, "bool", "int8", "uint8")
# The dtypes for which PopLibs has a codelet, by the kind of op. Casts and plain copies take every dtype.
_CODELETS = {
    kind: dtypes
    for kinds, dtypes in {
        "abs negate sign clip sum prod mean sumsquare l1": _SIGNED,
        "add sub mul div fmod maximum max min argmax argmin topk scaled_add sparse_accumulate onehot": _WORDS,
        "greater where": (*_WORDS, "bool"),
        "equal": (*_WORDS, "bool", "int16", "uint16"),
        "gather dynamic_slice dynamic_update init": _MOVABLE,
    }.items()
    for kind in kinds.split()
}


def verify(ir: Ir) -> dict[Graph, Summary]:
    """Check the graphs that can run, and summarise each, callees first."""
    if ir.main_graph._inputs:
        raise popart_exception("The main graph has a `graph_input`, which nothing can supply. Use `host_load`.")
    summaries: dict[Graph, Summary] = {}
    for graph in called_graphs(ir):
        for op in graph._ops:
            _check_op(op, summaries)
        check_ordering(graph, summaries)
        summaries[graph] = Summary(graph, summaries)
    for variable in ir.main_graph.variables:
        _check_variable(variable)
    transfers = summaries[ir.main_graph].transfers
    # PopXL sizes every stream's array for the busiest stream; `Session.run` refuses those that fall short of it.
    busiest = max((moved.most for moved in transfers.values()), default=0)
    for stream, moved in transfers.items():
        if moved.fewest > ir.num_host_transfers or busiest < ir.num_host_transfers:
            raise miscounted(stream, moved)
    return summaries


def miscounted(stream: Stream, moved: Transfers) -> popart_exception:
    times = moved.fewest if moved.fewest == moved.most else f"{moved.fewest} to {moved.most}"
    return moved.op.error(
        f"one run moves the stream {stream.tensor_id} {times} times, "
        f"but ir.num_host_transfers is {moved.op.graph.ir.num_host_transfers}."
    )


def count_ipus(summaries: dict[Graph, Summary]) -> int:
    """The IPUs in one replica."""
    ops = [op for graph in summaries for op in graph._ops]
    return 1 + max(t._ipu or 0 for op in ops for t in (*op.inputs, *op.outputs)) if ops else 0


def count_shards(variable: Variable) -> int:
    """Among how many replicas a remote variable is divided; 0 if its buffer suits no number."""
    assert variable._remote is not None
    buffer, _, sharded = variable._remote
    size = math.prod(buffer.tensor_shape)
    if not sharded:
        return int(size == variable.nelms)
    group_size = variable.replica_grouping.const_rg.group_size
    candidates = [buffer._shard_over] if buffer._shard_over else range(group_size, 0, -1)
    return next((n for n in candidates if group_size % n == 0 and math.ceil(variable.nelms / n) == size), 0)


def _check_op(op: Op, summaries: dict[Graph, Summary]) -> None:
    for t in (*op.inputs, *op.outputs):
        if t.dtype.as_numpy().itemsize > 4:
            raise op.error(f"an IPU has no {t.dtype.name}, the dtype of {t.id}.")
    if op.problem:
        raise op.error(op.problem)
    _check_codelet(op)
    for t in op.inputs:
        if isinstance(t, Variable) and t._remote is not None:
            raise op.error(f"{t} lives in a remote buffer; read it with `remote_load`.")
        if t.meta_shape and op.kind in _POSITIONAL:
            raise op.error(f"{t} is a shard, whose elements are in no defined order. Gather it first.")
    if op.called_graphs:
        inputs = sum(len(graph._inputs) for graph in op.called_graphs) + (op.kind == "conditional")
        if inputs != len(op.inputs) or any(len(graph._outputs) < len(op.outputs) for graph in op.called_graphs):
            raise op.error("the graph was given another input after this op was built.")
    for position in real_writes(op, summaries):
        if any(isinstance(storage, Constant) for storage in op.inputs[position]._storages):
            raise op.error(f"it writes to the constant {op.inputs[position].id}. Use `ops.init` or a variable.")
    if "group" in op.attrs and len(op.attrs["group"].assignment) != op.graph.ir.replication_factor:
        raise op.error(f"{op.attrs['group']} was made for another replication factor.")


def _check_codelet(op: Op) -> None:
    dtypes = _CODELETS.get(op.kind)
    if op.kind == "scatter_reduce":
        dtypes = _MOVABLE if op.attrs["reduction"] == "none" else _WORDS
    if dtypes is None or op.is_erased or op.attrs.get("defined") is False:
        return
    t = op.outputs[0] if op.kind in ("where", "init", "onehot") else op.inputs[0]
    if t.nelms and t.dtype.name not in dtypes:
        raise op.error(f"PopLibs has no codelet for {t.dtype.name}, only for {', '.join(dtypes)}. Cast it first.")


def _check_variable(variable: Variable) -> None:
    grouping = variable.replica_grouping
    if grouping.num_groups > 1 and len(grouping.assignment) != variable.ir.replication_factor:
        raise popart_exception(f"The grouping of {variable} was made for another replication factor.")
    if variable._remote is not None:
        buffer, offset, _ = variable._remote
        if not count_shards(variable) or buffer.tensor_dtype is not variable.dtype or not 0 <= offset < buffer.entries:
            raise popart_exception(
                f"{variable} does not fit entry {offset} of a remote buffer with {buffer.entries} entries "
                f"of {buffer.tensor_dtype.name} {buffer.tensor_shape}."
            )
