"""PopART's `Autodiff`, for the graphs of one op to which the emulator gives a gradient op."""

from __future__ import annotations

from typing import Any

from pag_ipu.emulator import popxl as emulator

from ._graphs import Graph, Ir
from ._ops import Op, Tensor, addScope
from ._values import GraphId, Plain, TensorInfo


class Autodiff:
    def apply(self, ir: Ir, name: str, provided: list[str], required: Plain, callees: Any) -> dict[str, Plain]:
        forward = ir.graphs[name]
        twins = [[forward.getTensor(each).twin for each in names] for names in (provided, required.value)]
        info = emulator.transforms.autodiff(forward.twin, *twins)
        names = {id(t.twin): t.id for t in forward.getTensors()}
        forward.outputs = [names[id(twin)] for twin in forward.twin.outputs]

        backward = ir.graphs[f"{name}_bwd"] = Graph(ir, f"{name}_bwd", info.graph)
        (original,) = forward.getOps()
        op = Op(backward, original.settings)
        op.type, op.twins = f"{original.type}Grad", list(info.graph._ops)
        for index, twin in enumerate(info.graph.inputs):
            backward.inputs.append(
                Tensor(backward, addScope(backward, f"in{index}"), TensorInfo.of(twin), twin=twin).id
            )
            op.connectInTensor(index, backward.inputs[index])
        for index, twin in enumerate(info.graph.outputs):
            op.createAndConnectOutTensor(index, f"out{index}")
            op.outputs[index].twin, op.outputs[index].info = twin, TensorInfo.of(twin)
            backward.outputs.append(op.outputs[index].id)

        def connections(expected: Any) -> list[Plain]:
            kinds = Plain.ExpectedConnectionType
            return [Plain(fwdId=names[id(x.fwd_tensor)], type=getattr(kinds, x.connection_type.name)) for x in expected]

        inputs, outputs = connections(info.expected_inputs), connections(info.expected_outputs)
        return {GraphId(name): Plain(bwdGraphId=backward.id, expectedInputs=inputs, expectedOutputs=outputs)}
