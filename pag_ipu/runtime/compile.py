"""`pag.compile`: a function of tensors as a function of NumPy arrays."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
import optree

from pag_ipu.core import trees
from pag_ipu.core.eager import is_eager
from pag_ipu.core.origin import attributed, current_origin, entry_point, hide_our_frames, user_line
from pag_ipu.ops.collectives import all_reduce
from pag_ipu.ops.operands import as_tensor
from pag_ipu.runtime import arguments
from pag_ipu.runtime.builder import Builder, BuildOptions
from pag_ipu.runtime.eager import step_key, traced_with_values
from pag_ipu.runtime.executable import Executable
from pag_ipu.runtime.layouts import dealt
from pag_ipu.runtime.parameters import Parameters, State
from pag_ipu.runtime.report import Report
from pag_ipu.runtime.store import Counters, Programs, Store


class Traced(NamedTuple):
    executable: Executable
    result_structure: trees.Structure


class Compiled:
    """What `pag.compile` returns. Call it with arrays; as a context manager it closes itself.

    One that is `borrowed` from a trainer has dropout off, and is given the trainer's state but does not return it.
    It may move on an `own_state` instead.

    Attributes:
        plan: what was chosen under `ipus=`, once a call or a report has shown it the arguments.
    """

    plan: Any = None
    # `_around(fn, has_stages, *args)` runs in place of the function, as a loop over several calls of it does.
    _around: Any = None

    def __init__(
        self,
        fn: Callable[..., Any],
        store: Store,
        parameters: Parameters,
        replicas: int | None,
        static_argnums: int | Sequence[int],
        options: BuildOptions,
        borrowed: bool = False,
        own_state: State | None = None,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"compile needs a function, not {fn!r}")
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._store, self._parameters, self._replicas = fn, store, parameters, replicas
        self._static = (static_argnums,) if isinstance(static_argnums, int) else tuple(static_argnums)
        self._borrowed, self._own_state = borrowed, own_state if borrowed else parameters.state
        self._counters = Counters(store.counters.seed) if borrowed else store.counters
        self._programs: Programs[Traced] = Programs(store, options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # As `entry_point` does, without its cost on the shortest calls.
        try:
            with self._store.lock:
                arrays: Sequence[np.ndarray] = args
                traced = self._programs.find((*[type(x) is np.ndarray and (x.shape, x.dtype) for x in args], *kwargs))
                if traced is None or self._parameters.half or is_eager():
                    traced, arrays = self._prepare(args, kwargs, is_eager())
                executable, counters = traced.executable, self._counters
                with self._store.running(executable):
                    counters.step_count += 1
                    if self._replicas is not None:
                        arrays = [np.asarray(x[0, ...] if self._replicas == 1 else x, order="C") for x in arrays]
                    elif executable.replicas > 1:  # A plan's replicas, of which the caller knows nothing.
                        arrays = [np.stack([x] * executable.replicas) for x in arrays]
                    results, codes = executable.run(arrays, counters.seed, counters.step_count)
            if codes is not None:
                raise executable.fault(codes.ravel())
            if self._replicas is None and executable.replicas > 1:
                results = [x[0, ...] for x in results]
            return traced.result_structure.unflatten(
                [x[np.newaxis] for x in results] if self._replicas == 1 else results
            )
        except BaseException as error:
            hide_our_frames(error)
            raise

    @property
    @entry_point
    def params(self) -> Any:
        """Whole copies of the parameters. Assign a tree of the same structure and shapes to replace them."""
        return self._parameters.params.get(self._store)

    @params.setter
    @entry_point
    def params(self, params: Any) -> None:
        if not self._parameters.has_params:
            raise ValueError("this function was compiled without params=")
        self._parameters.params.set(self._store, params)

    @property
    @entry_point
    def state(self) -> Any:
        """A copy of the state, which too can be assigned."""
        state = self._own_state or self._parameters.state
        return state and state.get(self._store)

    @state.setter
    @entry_point
    def state(self, state: Any) -> None:
        kept = self._own_state or self._parameters.state
        if kept is None:
            raise ValueError("this function was compiled without state=")
        kept.set(self._store, state)

    @entry_point
    def report(self, *args: Any, **kwargs: Any) -> Report:
        """What a call with these arguments would cost; with none, the latest program. Nothing is compiled or run."""
        with self._store.lock:
            if self._programs.by_key and not args and not kwargs:
                return Report(next(reversed(self._programs.by_key.values())).executable, plan=self.plan)
            blanks = tuple(map(arguments.with_blanks, args)), arguments.with_blanks(kwargs)
            return Report(self._prepare(*blanks)[0].executable, plan=self.plan)

    def close(self) -> None:
        """Free the device and the compiled programs. Parameters and state are kept, and a call compiles again."""
        self._programs.close()

    def __enter__(self) -> Compiled:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

    def _prepare(
        self, args: Sequence[Any], kwargs: dict[str, Any], eager: bool = False
    ) -> tuple[Traced, list[np.ndarray]]:
        """The program for these arguments, built but perhaps not yet compiled, and their arrays."""
        static = self._static_arguments(args)
        args = tuple(None if position in static else argument for position, argument in enumerate(args))
        leaves, structure, keys = arguments.flatten((args, kwargs))
        arrays = [self._array(leaf, structure, position) for position, leaf in enumerate(leaves)]
        # Bare arrays have the key that `__call__` tries first.
        key: tuple[Any, ...] = tuple([(array.shape, array.dtype) for array in arrays])
        kept = tuple(map(arguments.is_kept, leaves))
        if kwargs or structure.num_nodes != len(arrays) + 3 or any(kept):
            key = (structure, keys, kept, *key, *map(_static_key, static.values()))
        traced = None if eager else self._programs.find(key)
        if traced is None:
            ports = [(x.shape[self._replicas is not None :], x.dtype, keep) for x, keep in zip(arrays, kept)]
            call = functools.partial(_emit, self._fn, self._around, self._own_state, structure, ports, static)
            if eager:
                counters = Counters(self._counters.seed, self._counters.step_count + 1)
                emit = traced_with_values(functools.partial(call, self._parameters), arrays, self._store, counters)
                key = (step_key(builder := self._trace(emit)),)
            traced = self._programs.find(key)
            if traced is None:
                executable = Executable(builder) if eager else self._build(call, [port[0] for port in ports])
                traced = self._programs.keep(key, Traced(executable, executable.builder.result))
        return traced, arrays

    def _build(self, call: Callable[..., Any], shapes: Sequence[tuple[int, ...]]) -> Executable:
        """`call(parameters, builder)` traces the function, for arguments of these shapes."""
        return Executable(self._trace(functools.partial(call, self._parameters)))

    def _trace(self, emit: Callable[..., Any]) -> Builder[Any]:
        try:
            builder = self._programs.trace(emit, training=not self._borrowed)
        except ValueError:
            if not self._rejoin():
                raise
            return self._trace(emit)
        if self._gives_own_copies(builder):
            self._programs.by_key.clear()
            builder = self._programs.trace(emit, training=not self._borrowed)
        return builder

    def _rejoin(self) -> bool:
        """Make whole any weights that need not be in pieces, since a function that takes pieces is a body."""
        return False

    def _gives_own_copies(self, builder: Builder[Any]) -> bool:
        """PopXL reads back one replica of a group, so a parameter that is written needs a group for each replica."""
        variables, replicas = self._store.variables, builder.replicas
        written = [name for name in builder.written if name.startswith("params/")]
        shared = [name for name in written if dealt(variables[name], replicas).size < replicas]
        variables.update({name: dataclasses.replace(variables[name], may_differ=True) for name in shared})
        return bool(shared)

    def _static_arguments(self, args: Sequence[Any]) -> dict[int, Any]:
        if not all(-len(args) <= position < len(args) for position in self._static):
            raise TypeError(f"static_argnums is {self._static}, but there are {len(args)} positional arguments")
        return {position % len(args): args[position] for position in self._static}

    def _array(self, leaf: Any, structure: trees.Structure, position: int) -> np.ndarray:
        try:
            array = arguments.by_replica(leaf, self._replicas)
            if self._parameters.half:
                arguments.check_fits_float16(leaf)
            return array
        except (TypeError, ValueError) as error:
            _, first, *path = structure.paths()[position]
            label = f"argument {first!r}" + "".join(f"[{key!r}]" for key in path)
            raise type(error)(f"compile: {label}: {error} (at {user_line()})") from None


def _emit(
    fn: Callable[..., Any],
    around: Callable[..., Any] | None,
    carried: State | None,
    structure: trees.Structure,
    ports: Sequence[tuple[tuple[int, ...], np.dtype, bool]],
    static: dict[int, Any],
    parameters: Parameters,
    builder: Builder[Any],
) -> trees.Structure:
    """It gives the structure of the result."""
    leaves = [parameters.as_data(builder.input(shape, dtype), kept) for shape, dtype, kept in ports]
    args, kwargs = structure.unflatten(leaves)
    args = [static.get(position, argument) for position, argument in enumerate(args)]
    given = state = parameters.state_tensors(builder)
    if carried is not None and carried is not parameters.state:
        state = carried.tensors(builder)
        args = [carried.structure.unflatten(map(as_tensor, state)), *args]

    def called(*args: Any, **kwargs: Any) -> Any:
        return parameters.call(builder, lambda args, kwargs: fn(*args, **kwargs), args, kwargs)

    has_stages = parameters.partition is not None and any(parameters.partition.ipus.values())
    run = called if around is None else functools.partial(around, called, has_stages)
    result = run(*parameters.arguments(builder, parameters.blocks(builder), given, args), **kwargs)
    with attributed(current_origin("compile")):
        if carried is not None:
            if not isinstance(result, (tuple, list)) or len(result) != 2:
                raise TypeError(f"with state=, the function must return (result, new_state), not {result!r}")
            result, new_state = result[0], carried.checked(result[1], state, "the function")
        outputs, result_structure = trees.flatten(result)
        code = builder.finish_checks()
        for output in outputs:
            builder.output(output)
        if carried is not None:
            # The new state is kept unless a check has failed on any replica.
            changed = {path: x for path, x, old in zip(carried.paths, new_state, state) if x._value is not old._value}
            carried.write(builder, changed, None if code is None or not changed else all_reduce(code) == 0)
    return result_structure


def _static_key(value: Any) -> Any:
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            f"compile: a static argument must be hashable, but a {type(value).__name__} is not (at {user_line()})"
        ) from None
    # 1, 1.0 and True are equal, as are 0.0 and -0.0, but they build different programs.
    return value, *[repr(x) if isinstance(x, float) else type(x) for x in optree.tree_leaves(value)]
