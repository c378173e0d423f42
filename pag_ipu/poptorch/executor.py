"""`inferenceModel`, and what it shares with `trainingModel`."""

from __future__ import annotations

import functools
import inspect
import weakref
from typing import Any

import numpy as np
import optree
import torch

from pag_ipu import backend
from pag_ipu.control.scans import scan
from pag_ipu.core import interrupts
from pag_ipu.core.origin import entry_point, placed
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.replicas import as_grouping
from pag_ipu.poptorch import staleness
from pag_ipu.poptorch.batching import Signature, across_groups, divided, returned
from pag_ipu.poptorch.bindings import to_numpy
from pag_ipu.poptorch.enums import CommGroupType, OutputMode, VariableRetrievalMode
from pag_ipu.poptorch.errors import Error
from pag_ipu.poptorch.modules import ModuleFunction, Outcome, rehearse
from pag_ipu.poptorch.options import Options
from pag_ipu.poptorch.tracer import tensors_in
from pag_ipu.runtime.arguments import whole
from pag_ipu.runtime.compile import compile
from pag_ipu.runtime.layouts import Shard


class PoplarExecutor:
    """A module on the device. The first call, or `compile`, fixes the inputs. Other attributes are the module's."""

    def __init__(self, model: Any, options: Options | None) -> None:
        self.model: torch.nn.Module = model.model if isinstance(model, PoplarExecutor) else model
        if not isinstance(self.model, torch.nn.Module):
            raise Error(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
        (options or Options())._freeze()
        self.options: Any = (options or Options()).clone()
        self.options._freeze()
        self.per_replica_params: dict[str, tuple[CommGroupType, int, VariableRetrievalMode]] = {}
        self._signature: Signature | None = None
        self._program: Any = None

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(vars(self).get("model"), name)
        if name in self.model._parameters and attribute is not None:
            # A tensor of its own, which shares the data, so that the parameter itself gains no attribute.
            attribute = torch.nn.Parameter(attribute.detach(), attribute.requires_grad)
            vars(attribute)["replicaGrouping"] = functools.partial(self._group, name)
        return attribute

    def _group(self, name: str, comm_group_type: CommGroupType, shards: int, variable_retrieval_mode: Any) -> None:
        """`shards` is the size of a group. The parameter leads with an entry for each group."""
        if self.isCompiled():
            raise Error("replicaGrouping must be called before the model is compiled")
        if variable_retrieval_mode == VariableRetrievalMode.AllReplicas and comm_group_type != CommGroupType.NoGrouping:
            raise Error("VariableRetrievalMode.AllReplicas is not supported: a group's replicas hold equal values")
        self.per_replica_params[name] = comm_group_type, shards, variable_retrieval_mode

    @entry_point
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self._arguments(args, kwargs)
        self._prepare(arguments)
        (stacked, overwritten), default = self._run(divided(arguments, self.options))
        self._write_arguments(tensors_in(arguments), overwritten)
        leaves, structure = optree.tree_flatten(stacked)
        return structure.unflatten(
            [returned(x, dtype, self.options, default) for x, dtype in zip(leaves, self._dtypes)]
        )

    def _write_arguments(self, tensors: list[torch.Tensor], overwritten: dict[int, np.ndarray]) -> None:
        """What `forward` writes in place shows in the caller's tensor, as the first replica of each group has it."""
        for place, stacked in overwritten.items():
            ranks = as_grouping(self._data_group, self.options.replication_factor).ranks
            pieces = stacked[:, np.unique(ranks, return_index=True)[1]]
            tensors[place].data.copy_(torch.tensor(pieces).reshape(tensors[place].shape))

    @entry_point
    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Trace the model for such inputs. The device's code is made at the first call."""
        self._prepare(self._arguments(args, kwargs))

    def _arguments(self, args: Any, kwargs: Any) -> Any:
        bound = inspect.signature(self.model.forward).bind(*args, **kwargs)
        return bound.args, bound.kwargs

    def _prepare(self, arguments: Any) -> None:
        if self._signature is not None:
            self._signature.check(arguments)
            return
        options, signature = self.options, Signature.of(arguments)
        replicas = options.replication_factor
        self._data_group = across_groups(options.input_cgt, options.input_group_size, replicas)
        self._shards = {
            name: Shard(0, across_groups(kind, size, replicas))
            for name, (kind, size, _) in self.per_replica_params.items()
            if kind != CommGroupType.All
        }
        params = {name: to_numpy(t) for name, t in self.model.named_parameters()}
        for name, shard in self._shards.items():
            if params[name].shape[:1] != (shard.group.size,):
                raise Error(f"{name} has shape {params[name].shape}, but must lead with its {shard.group.size} groups")
        examples = signature.filled(torch.tensor(x[0]) for x in divided(arguments, options))
        self._function = ModuleFunction(self.model, examples, options.execution_strategy._ipus())
        outcome = rehearse(self._function, self._own(params), examples[0], examples[1], replicas)
        if outcome.changed and replicas > 1 and options.broadcast_buffers:
            raise Error(
                f"forward changes the buffer {min(outcome.changed)}, which PopTorch cannot broadcast across replicas; "
                "call options.broadcastBuffers(False)"
            )
        self._dtypes, self._changing = outcome.dtypes, list(outcome.changed)
        self._build(signature, outcome)
        self._signature = signature

    def _own(self, params: Any) -> Any:
        return {name: x[0] if name in self._shards else x for name, x in params.items()}

    def _forward(
        self, signature: Signature, weights: Any, state: Any, inputs: Any
    ) -> tuple[Outcome, dict[str, Tensor]]:
        """`weights` has the parameters, and the buffers that do not change."""
        params = {name: weights[name] for name, _ in self.model.named_parameters()}
        buffers = {**{name: x for name, x in weights.items() if name not in params}, **state}
        outcome = self._function._run(self._own(params), buffers, *signature.filled(inputs))
        return outcome, {name: outcome.changed.get(name, state[name]) for name in state}

    def _host_tensors(self) -> dict[str, torch.Tensor]:
        return {**dict(self.model.named_parameters()), **dict(self.model.named_buffers())}

    def _host_values(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """The weights, and the buffers that `forward` changes."""
        arrays = {name: to_numpy(t) for name, t in self._host_tensors().items()}
        return {name: x for name, x in arrays.items() if name not in self._changing}, {
            name: arrays[name] for name in self._changing
        }

    def _device_options(self) -> dict[str, Any]:
        # PopTorch runs on hardware unless it is told not to. The emulator has none to offer.
        hardware = backend.NAME == "sdk" and not self.options.use_model
        return {
            "replicas": self.options.replication_factor,
            "seed": getattr(self.options, "random_seed", torch.initial_seed()) % 2**64,
            "device": "ipu_hw" if hardware else None,
            "debug_nans": self.options.Precision.floating_point_exceptions,
        }

    def _build(self, signature: Signature, rehearsed: Outcome) -> None:
        # The program must not keep its owner alive, or a dropped wrapper would hold the device.
        owner, count = weakref.proxy(self), self.options.device_iterations

        def iterations(weights: Any, state: Any, inputs: list[Tensor]) -> Any:
            def one(state: Any, inputs: list[Tensor]) -> Any:
                outcome, state = owner._forward(signature, weights, state, inputs)
                return state, (outcome.result, outcome.overwritten)

            if count > 1:
                return scan(one, state, inputs, length=count)[::-1]
            state, result = one(state, [x[0] for x in inputs])
            return optree.tree_map(_with_first_axis, result), state

        weights, state = self._host_values()
        self._program = compile(
            iterations, params=weights, state=whole(state), sharded=self._shards, **self._device_options()
        )
        self._generation = staleness.generation(self._host_tensors().values())

    def _run(self, arrays: list[np.ndarray]) -> tuple[Any, OutputMode]:
        if self._generation != staleness.generation(self._host_tensors().values()):
            self.copyWeightsToDevice()
        grouping = as_grouping(self._data_group, self.options.replication_factor)
        inputs = [x.reshape(-1, grouping.size, *x.shape[1:]).swapaxes(0, 1)[grouping.ranks] for x in arrays]
        try:
            results = self._program(inputs)
        finally:
            if self._changing:
                self._write_to_host({name: x[0] for name, x in self._program.state.items()})
        return optree.tree_map(lambda x: x.swapaxes(0, 1), results), OutputMode.All

    def _write_to_host(self, arrays: dict[str, np.ndarray]) -> None:
        tensors = self._host_tensors()
        for name, array in arrays.items():
            tensors[name].data.copy_(torch.as_tensor(array))

    def copyWeightsToDevice(self) -> None:
        """Call it after changing the module's weights on the host."""
        if self.isCompiled():
            weights, state = self._host_values()
            with interrupts.held():
                self._program.params, self._program.state = weights, whole(state)
                self._generation = staleness.generation(self._host_tensors().values())

    copyNamedBuffersToDevice = copyWeightsToDevice

    def copyWeightsToHost(self) -> None:
        staleness.refresh(self._host_tensors().values())

    copyWeightsToHostIfNeeded = copyWeightsToHost

    def load_state_dict(self, state_dict: Any, strict: bool = True) -> Any:
        result = self.model.load_state_dict(state_dict, strict)
        self.copyWeightsToDevice()
        return result

    def isCompiled(self) -> bool:
        return self._signature is not None

    def isAttachedToDevice(self) -> bool:
        return self.isCompiled() and not vars(self).get("_detached")

    def detachFromDevice(self) -> None:
        """Free the device. The next call takes it again."""
        self.copyWeightsToHost()
        self._detached = True
        if self.isCompiled():
            self._program.close()

    def attachToDevice(self) -> None:
        self._detached = False

    def destroy(self) -> None:
        self.detachFromDevice()
        self._signature, self._program, self._detached = None, None, False


def _with_first_axis(x: Tensor) -> Tensor:
    with placed(x._value.ipu):
        return x[None]


def inferenceModel(model: Any, options: Options | None = None) -> PoplarExecutor:
    """Run `model` on the device, in the train or eval mode that it is in. It picks up trained weights by itself."""
    if options is not None and options.Training.gradient_accumulation != 1:  # type: ignore[attr-defined]
        # Programs match PopTorch's words.
        raise Error(
            "You must set poptorch.Options().Training.gradientAccumulation to 1 or leave it as its default value (1) "
            "when running a poptorch.inferenceModel()."
        )
    return PoplarExecutor(model, options)
