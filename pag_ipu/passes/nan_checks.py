"""`debug_nans=True`: checks, made of PopXL ops, that name the first op to give a NaN."""

from __future__ import annotations

import dataclasses
import functools
from typing import Sequence

import numpy as np

from pag_ipu.control.scan.primitive import is_loop, micro_batches
from pag_ipu.core.analyses import producers, size
from pag_ipu.core.interpreter import fresh, in_place_of, rewritten
from pag_ipu.core.origin import attributed, placed
from pag_ipu.core.primitive import Primitive
from pag_ipu.core.program import Program, programs_of
from pag_ipu.core.record import Node, Spec, current_record
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.creation import zeros
from pag_ipu.ops.faults import first_fault, least_fault, with_fault
from pag_ipu.ops.logic import where
from pag_ipu.ops.piecewise import isnan
from pag_ipu.ops.placement import on_ipu
from pag_ipu.passes.settings import PassSettings

# It stands where a step decides what to keep. This pass gives it the fault code with the NaNs so far.
checks_done = Primitive("checks_done", lambda code: code, types=Spec.of)


def check_nans(program: Program, settings: PassSettings) -> Program:
    return _Checks(settings.nan_phases, {}).added_to(program, []) if settings.nan_phases else program


class _Checks:
    """Each IPU has a code of its own, so that no check holds up a pipeline. A body gives its codes as last results."""

    def __init__(self, phases: Sequence[str], bodies: dict[Program, Program]) -> None:
        self._phases, self._bodies = phases, bodies
        self._codes: dict[int, Tensor] = {}

    def added_to(self, program: Program, homes: Sequence[int] | None) -> Program:
        """The program, giving all its codes as one on each of `homes`; with None, each where it is."""
        makers = producers(program.nodes)
        # Inside an op, a NaN may be made and then discarded.
        self._leaving = set(program.outputs) | {
            x
            for node in program.nodes
            for x in node.inputs
            if x in makers and (makers[x].origin[:2] != node.origin[:2] or programs_of(node))
        }
        return rewritten(
            program, self._visit, lambda: list(self._codes.values() if homes is None else map(self._all, homes))
        )

    def _all(self, ipu: int) -> Tensor:
        with placed(ipu):
            return functools.reduce(least_fault, [on_ipu(ipu, x) for x in self._codes.values()] or [self._code(ipu)])

    def _code(self, ipu: int) -> Tensor:
        return self._codes[ipu] if ipu in self._codes else zeros((), np.int32)

    def _visit(self, node: Node) -> list[Tensor] | None:
        if node.primitive is checks_done:
            self._phases, code = (), Tensor(node.inputs[0])
            with in_place_of(node):
                return [where(code == 0, self._all(0), code)]
        if node.origin.phase not in self._phases:
            return None
        if programs_of(node) and not node.is_lowered:
            self._through(node)
            return list(map(Tensor, node.outputs))
        current_record().nodes.append(node)
        for value in node.outputs if node.inputs and not node.origin.is_trainers else ():
            is_intact = not node.is_lowered or value.storage is None
            if value in self._leaving and value.dtype.is_floating_point and size(value) and is_intact:
                with attributed(node.origin), placed(value.ipu):
                    found, ipu = isnan(Tensor(value)).sum() > 0, value.ipu or 0
                    message = f"gave the first NaN, in a {value} tensor"
                    self._codes[ipu] = with_fault(self._code(ipu), found, FloatingPointError, message)
        return list(map(Tensor, node.outputs))

    def _through(self, node: Node) -> None:
        homes = None if node.primitive is micro_batches else [node.ipu or 0]
        params = dict(node.params)
        for key, body in node.params.items():
            if isinstance(body, Program):
                if body not in self._bodies:
                    with in_place_of(node):
                        self._bodies[body] = _Checks(self._phases, self._bodies).added_to(body, homes)
                params[key] = checked = self._bodies[body]
                codes = checked.outputs[len(body.outputs) :]
        leading, swaps = ([node.params["length"]], len(node.params["swaps"])) if is_loop(node) else ([], 0)
        results, count = [fresh(code, *leading) for code in codes], len(node.outputs) - bool(swaps)
        if swaps:
            given = node.params["body"].outputs
            params["body"] = Program(checked.inputs, checked.nodes, [*given[:count], *codes, *given[count:]])
        outputs = (*node.outputs[:count], *results, *node.outputs[count:])
        current_record().nodes.append(dataclasses.replace(node, params=params, outputs=outputs))
        if leading and results:
            home = results[0].ipu or 0
            with attributed(node.origin), placed(home):
                first = first_fault([on_ipu(home, Tensor(x)) for x in results], node.params["style"].reverse)
            results = [first._value]
        for result in map(Tensor, results):
            ipu = result._value.ipu or 0
            with attributed(node.origin), placed(ipu):
                self._codes[ipu] = where(self._code(ipu) == 0, result, self._code(ipu))
