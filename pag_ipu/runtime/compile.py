"""`pag.compile`: a function of tensors as a function of NumPy arrays."""

from __future__ import annotations

import functools
import operator
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
import optree

from pag_ipu.core import trees
from pag_ipu.core.origin import attributed, current_origin, user_line
from pag_ipu.ops.operands import device_array, is_tensor
from pag_ipu.runtime.executable import Executable, check_replicas, check_seed
from pag_ipu.runtime.parameters import Parameters
from pag_ipu.runtime.report import Report
from pag_ipu.runtime.weights import Weights


class Traced(NamedTuple):
    executable: Executable
    result_structure: trees.Structure


class Compiled:
    """What `pag.compile` returns. Call it with arrays; as a context manager it closes itself."""

    def __init__(
        self,
        fn: Callable[..., Any],
        replicas: int | None = None,
        parameters: Parameters | None = None,
        static_argnums: int | Sequence[int] = (),
        seed: int = 0,
        device: Any = None,
        debug_nans: bool = False,
        training: bool = True,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"compile needs a function, not {fn!r}")
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        self._replicas = replicas
        self._parameters = parameters
        self._weights = Weights() if parameters is None else parameters.weights
        self._static = (static_argnums,) if isinstance(static_argnums, int) else tuple(static_argnums)
        self._seed = check_seed(seed)
        self._device = device
        self._debug_nans = debug_nans
        self._training = training
        self._calls = 0
        self._traces: dict[Any, Traced] = {}
        # The programs that take their arguments as they come, to which a call has a shorter way.
        self._direct: dict[Any, Traced] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        key = (*[type(x) is np.ndarray and (x.shape, x.dtype) for x in args], *kwargs)
        arrays: Sequence[np.ndarray] = args
        traced = self._direct.get(key)
        if traced is None:
            traced, arrays = self._prepare(args, kwargs)
            if not kwargs and len(args) == len(arrays) and all(map(operator.is_, args, arrays)):
                self._direct[key] = traced
        executable, structure = traced
        self._calls += 1
        results = executable.run(arrays, self._seed, self._calls)
        return structure.unflatten([result[np.newaxis] for result in results] if self._replicas == 1 else results)

    @property
    def params(self) -> Any:
        """Whole copies of the parameters. Assign a tree of the same structure and shapes to replace them."""
        return None if self._parameters is None else self._parameters.get()

    @params.setter
    def params(self, params: Any) -> None:
        if self._parameters is None:
            raise ValueError("this function was compiled without params=")
        self._parameters.set(params)

    def report(self, *args: Any, **kwargs: Any) -> Report:
        """What a call with these arguments would cost; with none, the latest program. Nothing is compiled or run."""
        if self._traces and not args and not kwargs:
            return Report(list(self._traces.values())[-1].executable)
        return Report(self._prepare(args, kwargs)[0].executable)

    def close(self) -> None:
        """Free the device and the compiled programs. The parameters are kept, and another call compiles again."""
        self._weights.detach()
        self._traces.clear()
        self._direct.clear()

    def __enter__(self) -> Compiled:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

    def _prepare(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Traced, list[np.ndarray]]:
        """The program for these arguments, built but perhaps not yet compiled, and the arrays that it takes."""
        static = self._static_arguments(args) if self._static else {}
        if static:
            args = tuple(None if position in static else argument for position, argument in enumerate(args))
        leaves, structure = optree.tree_flatten((args, kwargs))
        arrays = [self._array(leaf, structure, position) for position, leaf in enumerate(leaves)]
        key = (structure, *[(array.shape, array.dtype) for array in arrays], *map(_static_key, static.values()))
        traced = self._traces.get(key)
        if traced is None:
            traced = self._traces[key] = self._trace(structure, arrays, static)
        return traced, arrays

    def _static_arguments(self, args: Sequence[Any]) -> dict[int, Any]:
        if not all(-len(args) <= position < len(args) for position in self._static):
            raise TypeError(f"static_argnums is {self._static}, but there are {len(args)} positional arguments")
        return {position % len(args): args[position] for position in self._static}

    def _array(self, leaf: Any, structure: trees.Structure, position: int) -> np.ndarray:
        try:
            if type(leaf) is not np.ndarray and is_tensor(leaf):
                raise TypeError("a compiled function takes arrays; inside a graph, call the plain function")
            array = device_array(leaf)
            if self._replicas is not None:
                if isinstance(leaf, (int, float)):
                    array = np.broadcast_to(array, self._replicas)
                if array.shape[:1] != (self._replicas,):
                    raise ValueError(f"its shape is {array.shape}, but must lead with the {self._replicas} replicas")
                array = array[0, ...] if self._replicas == 1 else array
            return np.asarray(array, order="C")
        except (TypeError, ValueError) as error:
            _, first, *path = structure.paths()[position]
            label = f"argument {first!r}" + "".join(f"[{key!r}]" for key in path)
            raise type(error)(f"compile: {label}: {error} (at {user_line()})") from None

    def _trace(self, structure: trees.Structure, arrays: Sequence[np.ndarray], static: dict[int, Any]) -> Traced:
        executable = Executable(self._replicas or 1, self._weights, self._device)
        with executable.building(self._debug_nans, self._training):
            inputs = [executable.input(array.shape[executable.replicas > 1 :], array.dtype) for array in arrays]
            args, kwargs = structure.unflatten(inputs)
            args = [static.get(position, argument) for position, argument in enumerate(args)]
            if self._parameters is not None:
                args = self._parameters.arguments(executable, args)
            result = self._fn(*args, **kwargs)
            with attributed(current_origin("compile")):
                outputs, result_structure = trees.flatten(result)
                for output in outputs:
                    executable.output(output)
        return Traced(executable, result_structure)


def _static_key(value: Any) -> Any:
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            f"compile: a static argument must be hashable, but a {type(value).__name__} is not (at {user_line()})"
        ) from None
    # 1, 1.0 and True are equal, but build different programs.
    return value, *map(type, optree.tree_leaves(value))


def compile(
    fn: Callable[..., Any],
    *,
    replicas: int | None = None,
    params: Any = None,
    sharded: Any = (),
    static_argnums: int | Sequence[int] = (),
    seed: int = 0,
    device: Any = None,
    debug_nans: bool = False,
) -> Compiled:
    """Turn a function written in our ops into one that takes NumPy arrays and returns fresh ones.

    It is compiled once for each structure, shapes, dtypes and static values. Python numbers are run-time scalars.
    Arrays that `fn` closes over are copied when it is traced.

    Args:
        replicas: if given, even as 1, every array argument and every result leads with a replica axis.
        params: arrays that stay on the device, with no replica axis. `fn` is then called as `fn(params, *args)`.
        sharded: names or patterns of parameters to divide over the replicas, or a dict from those to `pag.Shard`.
        static_argnums: positions in the call, not counting `params`, of hashable values that `fn` gets as they are.
        seed: decides the random numbers, which are fresh at each call.
        device: PopXL's name for it; by default "ipu_model". Hardware is "ipu_hw".
        debug_nans: raise `FloatingPointError` naming the first op that gives a NaN. It adds a check to every op.
    """
    count = 1 if replicas is None else check_replicas(replicas)
    if params is None and sharded:
        raise ValueError("sharded names parameters, but there is no params=")
    parameters = None if params is None else Parameters(params, sharded, count)
    return Compiled(fn, None if replicas is None else count, parameters, static_argnums, seed, device, debug_nans)
