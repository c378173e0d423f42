"""PopXL 3.4's public API. It builds and checks graphs with NumPy alone; a `Session` hands them to XLA."""

from . import dtypes, ops, tensor, transforms
from .context import (
    gcg,
    get_current_graph,
    get_ir,
    get_main_graph,
    gir,
    gmg,
    in_sequence,
    io_tiles,
    ipu,
    name_scope,
)
from .dtypes import (
    bool,
    complex64,
    complex128,
    double,
    dtype,
    float,
    float8_143,
    float8_152,
    float16,
    float32,
    float64,
    half,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from .graph import Graph
from .ir import Ir
from .module import Module
from .random_seed import create_seeds
from .remote_buffer import RemoteBuffer, remote_buffer
from .replica_grouping import ReplicaGrouping
from .session import Session
from .streams import DeviceToHostStream, HostToDeviceStream, d2h_stream, h2d_stream
from .tensor import (
    Tensor,
    TensorByRef,
    TensorSpec,
    constant,
    graph_input,
    graph_output,
    remote_replica_sharded_variable,
    remote_variable,
    replica_sharded_buffer,
    replica_sharded_variable,
    variable,
)
from .tensorlocation import ExecutionContext, ReplicatedTensorSharding, TensorLocation, TensorStorage, TileSet

tensor.ops = ops

__version__ = "3.4.0+emulator"

# fmt: off
__all__ = [
    "DeviceToHostStream", "ExecutionContext", "Graph", "HostToDeviceStream", "Ir", "Module", "RemoteBuffer",
    "ReplicaGrouping", "ReplicatedTensorSharding", "Session", "Tensor", "TensorByRef", "TensorLocation", "TensorSpec",
    "TensorStorage", "TileSet", "bool", "complex128", "complex64", "constant", "create_seeds", "d2h_stream", "double",
    "dtype", "dtypes", "float", "float16", "float32", "float64", "float8_143", "float8_152", "gcg", "get_current_graph",
    "get_ir", "get_main_graph", "gir", "gmg", "graph_input", "graph_output", "h2d_stream", "half", "in_sequence",
    "int16", "int32", "int64", "int8", "io_tiles", "ipu", "name_scope", "ops", "remote_buffer",
    "remote_replica_sharded_variable", "remote_variable", "replica_sharded_buffer", "replica_sharded_variable",
    "transforms", "uint16", "uint32", "uint64", "uint8", "variable",
]
# fmt: on
