"""A count of a built `Ir`'s ops, bytes and memory, with none of the report's code."""

import collections
import math

import numpy as np

from pag_ipu.emulator.popxl._verify import verify

TRANSFERS = ("host_", "remote_", "replicated_", "ipu_copy")


def nbytes(t):
    return math.prod(t.shape) * np.dtype(t.dtype.as_numpy()).itemsize


class Count:
    """`runs` is how often each kind of op runs, and `written` leaves out products and transfers."""

    def __init__(self, ir):
        summaries = verify(ir)
        self._live = {
            graph: [op for op in each.live_ops if not any(t._folded for t in op.outputs)]
            for graph, each in summaries.items()
        }
        self.dead = [op for graph, each in summaries.items() for op in set(graph._ops) - set(each.live_ops)]
        self.dead = [op for op in self.dead if not op.is_view]
        self._lasting = {}
        self.runs, self.written, self._clock, self._lives = collections.Counter(), 0, 0, []
        self._walk(ir.main_graph, {}, 1)
        changes = collections.defaultdict(lambda: np.zeros(self._clock + 2, np.int64))
        for t, first, last in self._lives:
            changes[t._ipu or 0][[first, min(last, self._clock) + 1]] += [nbytes(t), -nbytes(t)]
        self.ops, self.peak = sum(self.runs.values()), max(x.cumsum().max() for x in changes.values())

    def _touch(self, t, lives):
        if id(t) not in lives and id(t) not in self._lasting:
            self._lives.append([t, 0, math.inf])
            self._lasting[id(t)] = self._lives[-1:]
        for life in lives.setdefault(id(t), self._lasting.get(id(t))):
            life[2] = max(life[2], self._clock)
        return lives[id(t)]

    def _walk(self, graph, lives, times):
        for op in self._live[graph]:
            self._clock += 1
            read = [self._touch(t, lives) for t in op.inputs]
            if op.called_graphs:
                self._enter(op, read, lives, times)
            elif op.is_view or op.writes:
                lives[id(op.outputs[0])] = sum(read, []) if op.is_view else read[0]
            else:
                for t in op.outputs:
                    self._lives.append([t, self._clock, self._clock])
                    lives[id(t)] = self._lives[-1:]
            if not op.called_graphs and not op.is_view:
                self.runs[op.name] += times
                self.written += times * _written(op)

    def _enter(self, op, read, lives, times):
        body = max(op.called_graphs, key=lambda graph: len(graph._ops))
        if "remote_service" not in body.name:
            inner = dict(zip(map(id, reversed(body._inputs)), reversed(read)))
            self._walk(body, inner, times * op.attrs.get("count", 1))
            lives.update({id(t): self._touch(result, inner) for t, result in zip(op.outputs, body._outputs)})
            for t in op.inputs * (op.kind == "repeat"):
                self._touch(t, lives)


def _written(op):
    if op.name.startswith(("matmul", "conv", *TRANSFERS)) or (op.kind == "init" and not op.attrs["defined"]):
        return 0
    part = {"dynamic_update_": 2, "sparse_accumulate_": 1}.get(op.name)
    return sum(map(nbytes, op.outputs)) if part is None else nbytes(op.inputs[part])
