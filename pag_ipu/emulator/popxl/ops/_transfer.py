"""Ops that move tensors: to and from the host, remote buffers, other IPUs and other tiles."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from .. import dtypes
from .._program import Op, derived_name
from ..context import gcg
from ..errors import left_out, refuse
from ..remote_buffer import RemoteBuffer
from ..tensor import Tensor, constant
from .utils import _factor_problem, _index_problem, _operands, check_in_graph

if TYPE_CHECKING:
    from ..graph import Graph
    from ..streams import DeviceToHostStream, HostToDeviceStream, Stream


def _check_stream(name: str, stream: Stream, direction: str) -> None:
    if type(stream).__name__ != direction:
        raise TypeError(f"{name} needs a {direction}, not {stream}.")
    if stream._stream_tensor.ir is not gcg().ir:
        raise ValueError(f"{name} got {stream}, which belongs to another Ir.")


def host_load(h2d_stream: HostToDeviceStream, name: str | None = None) -> Tensor:
    """The stream's next value."""
    _check_stream("host_load", h2d_stream, "HostToDeviceStream")
    op = Op("host_load", [], {"stream": h2d_stream})
    return op.output(h2d_stream.shape, h2d_stream.dtype, name=f"{name or h2d_stream.tensor_id}_hostload")


def host_store(d2h_stream: DeviceToHostStream, t: Tensor) -> None:
    """Send `t` as the stream's next value."""
    _operands(t=t)
    _check_stream("host_store", d2h_stream, "DeviceToHostStream")
    if d2h_stream.dtype is not t.dtype or d2h_stream.shape != t.shape:
        raise ValueError(f"The shape or dtype of {t} does not match {d2h_stream}.")
    Op("host_store", [t], {"stream": d2h_stream})


def _remote_op(kind: str, name: str, buffer: RemoteBuffer, offset: int | Tensor, *inputs: Tensor) -> Op:
    if isinstance(offset, int):
        if offset < 0:
            refuse(name, f"the offset {offset} is negative.")
        offset = constant(offset, dtypes.uint32, "offset")
    check_in_graph(gcg(), offset=offset)
    if buffer._ir is not gcg().ir:
        raise ValueError(f"{name} got a remote buffer of another Ir.")
    for t in inputs:
        _operands(t=t)
        buffer.validate_tensor_matches_buffer(t)
    problem = _index_problem(offset) or _factor_problem(offset=offset)
    return Op(kind, inputs, {"buffer": buffer, "offset": offset}, name=name, problem=problem)


def remote_load(remote_buffer: RemoteBuffer, offset: int | Tensor, name: str | None = None) -> Tensor:
    """One entry of the buffer."""
    op = _remote_op("remote_load", "remote_load", remote_buffer, offset)
    name = name or f"id_{remote_buffer.remote_buffer_id}"
    shape, dtype = remote_buffer.tensor_shape, remote_buffer.tensor_dtype
    return op.output(shape, dtype, remote_buffer.meta_shape, f"{name}_remote_loaded")


def remote_load_(remote_buffer: RemoteBuffer, offset: int | Tensor, t: Tensor) -> Tensor:
    """Overwrite `t` with one entry of the buffer."""
    op = _remote_op("remote_load", "remote_load_", remote_buffer, offset, t)
    t._meta_shape = remote_buffer.meta_shape
    return op.output_in_place()


def remote_store(remote_buffer: RemoteBuffer, offset: int | Tensor, t: Tensor) -> None:
    _remote_op("remote_store", "remote_store", remote_buffer, offset, t)


def remote_code_load(graph: Graph, destination: str) -> None:
    left_out("remote code loading (remote_code_load)")


def code_copy(graph: Graph, source: str, destination: str) -> None:
    left_out("remote code loading (code_copy)")


def ipu_copy(t: Tensor, destination: int, source: int | None = None) -> Tensor:
    """A copy of `t` on another IPU of the replica."""
    _operands(t=t)
    source = t._ipu if source is None else source
    if source is None:
        raise ValueError(f"Could not infer the ipu of {t}. Please specify `source`.")
    problem = None
    if t._producer is not None and t._ipu not in (None, source):
        problem = f"the source is given as IPU {source}, but {t} is on IPU {t._ipu}."
    op = Op("identity", [], name="ipu_copy", problem=problem)
    op.read(t, source, op.tile_set)
    op.ipu = destination
    return op.output_like(t, derived_name(t, f"_c{destination}"))


def io_tile_copy(t: Tensor) -> Tensor:
    """A copy of `t` on the IO tiles if it is on the compute tiles, and the other way round."""
    _operands(t=t)
    op = Op("identity", [], name="io_tile_copy")
    if t._ipu is not None:
        op.ipu = t._ipu
        op.tile_set = _OTHER_TILES[t.tile_set]
    op.read(t, op.ipu, _OTHER_TILES[op.tile_set])
    return op.output_like(t, derived_name(t, "_iotilecopy"))


_OTHER_TILES = {"io": "compute", "compute": "io"}


def print_tensor(
    t: Tensor,
    title: str | None = None,
    print_self: bool = True,
    print_gradient: bool = False,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 75,
    digits: int = 8,
    float_format: Literal["auto", "fixed", "scientific", "none"] = "auto",
    separator: str = " ",
    open_bracket: str = "[",
    close_bracket: str = "]",
) -> Tensor:
    """Print `t` to standard error each time the op runs, and return a copy."""
    _operands(t=t)
    if any(len(mark) != 1 for mark in (separator, open_bracket, close_bracket)):
        raise ValueError("The separator and each bracket of print_tensor must be 1 character exactly.")
    pattern = {"auto": None, "none": None, "fixed": f"{{:.{digits}f}}", "scientific": f"{{:.{digits}e}}"}[float_format]
    if not print_self:
        return Op("identity", [t], name="print_tensor").output_like(t)
    layout = {
        "threshold": summarise_threshold or t.nelms,
        "edgeitems": edge_items,
        "max_line_width": max_line_width or 2**31,
        "precision": digits,
        "separator": separator,
        "formatter": {"float_kind": pattern.format} if pattern else None,
    }
    attrs = {"title": title or f"print_{t.name}", "layout": layout, "brackets": open_bracket + close_bracket}
    return Op("print_tensor", [t], attrs).output_like(t)
