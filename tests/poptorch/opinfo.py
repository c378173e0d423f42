"""Runs samples from torch's own table of ops, OpInfo, and compares values and gradients with torch's."""

import dataclasses

import numpy as np
import optree
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import pag_ipu as pag

TOLERANCE = 1e-4
# Where torch's result is not defined, or its gradient is not the derivative, what is compared in its place.
REPHRASED = {
    # Its gradient is right only for what a log_softmax gives.
    "nn.functional.ctc_loss": lambda op, x, *args, **kwargs: op(x.log_softmax(-1), *args, **kwargs),
    # Its gradient is right only for a symmetric matrix, which the samples are not.
    "linalg.pinv.hermitian": lambda op, a, **kwargs: op(a + a.mT, **kwargs),
    # The signs of singular vectors and of eigenvectors are arbitrary.
    **dict.fromkeys(
        ["svd", "linalg.svd", "linalg.eigh"], lambda op, *args, **kwargs: [x * x for x in op(*args, **kwargs)]
    ),
    # The statistics that it saves in evaluation differ between torch's devices.
    **dict.fromkeys(
        ["native_batch_norm", "_native_batch_norm_legit"], lambda op, *args: op(*args)[: 3 if args[5] else 1]
    ),
}


def name_of(entry):
    return entry.name + (f".{entry.variant_test_name}" if entry.variant_test_name else "")


class Call(torch.nn.Module):
    """An entry with one sample's other arguments, as a module of that sample's tensors."""

    def __init__(self, entry, sample):
        super().__init__()
        self.entry = entry
        self.leaves, self.structure = optree.tree_flatten((sample.input, sample.args, sample.kwargs))

    @property
    def tensors(self):
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def forward(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        first, args, kwargs = self.structure.unflatten(leaves)
        call = REPHRASED.get(name_of(self.entry), lambda op, *args, **kwargs: op(*args, **kwargs))
        results = map(torch.as_tensor, optree.tree_leaves(call(self.entry.op, first, *args, **kwargs)))
        return [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in results]


class Draws(TorchDispatchMode):
    """Notes whether any op takes a random number."""

    found = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in func.tags else None
        result = func(*args, **kwargs or {})
        self.found |= before is not None and not torch.equal(before, torch.get_rng_state())
        return result


@dataclasses.dataclass
class Case:
    name: str
    label: str
    function: object
    inputs: list
    # The places of the inputs that get gradients, and of the outputs that send them.
    sources: list
    seeds: dict
    expected: list
    gradients: list
    # If not, as for random numbers and `empty`, only shapes and dtypes are compared.
    is_determined: bool

    def emit(self, inputs, seeds):
        def differentiable(*chosen):
            given = dict(zip(self.sources, chosen))
            outputs = self.function({}, *[given.get(place, x) for place, x in enumerate(inputs)])
            return {place: outputs[place] for place in seeds}, outputs

        if not seeds:
            return differentiable()[1], ()
        _, pull_back, outputs = pag.vjp(differentiable, *[inputs[place] for place in self.sources], has_aux=True)
        return outputs, pull_back(seeds)

    def difference(self, outputs, gradients):
        if len(outputs) != len(self.expected):
            return f"{len(outputs)} results for {len(self.expected)}"
        for kind, found, wanted in ("result", outputs, self.expected), ("gradient", gradients, self.gradients):
            for place, (ours, theirs) in enumerate(zip(found, wanted)):
                if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
                    return f"{kind} {place} is {ours.dtype}{ours.shape}, not {theirs.dtype}{theirs.shape}"
                if self.is_determined and not _close(ours, theirs, kind):
                    return f"{kind} {place} is {_brief(ours, theirs)}"
        return None


def _close(ours, theirs, kind):
    if theirs.dtype.kind != "f":
        return np.array_equal(ours, theirs)
    if kind == "gradient":  # Where torch has no derivative, neither answer is right.
        ours, theirs = ours[np.isfinite(theirs)], theirs[np.isfinite(theirs)]
    tolerance = max(TOLERANCE, 10 * float(np.finfo(theirs.dtype).eps))
    finite = np.abs(theirs[np.isfinite(theirs)].astype(float))
    return np.allclose(ours, theirs, tolerance, tolerance * max(np.median(finite) if finite.size else 0, 1), True)


def _brief(ours, theirs):
    wrong = ~np.isclose(ours, theirs, 1e-4, 1e-4, equal_nan=True)
    return f"{ours[wrong][:4]}, not {theirs[wrong][:4]}, at {wrong.sum()} of {wrong.size} places"


def _array(t):
    """As the IPU has it, in 32 bits."""
    array = t.numpy(force=True).copy()
    return array.astype({"float64": "float32", "int64": "int32"}.get(array.dtype.name, array.dtype))


def _kind(sample):
    """Samples of one kind differ only in sizes and numbers."""

    def describe(leaf):
        if isinstance(leaf, torch.Tensor):
            return min(leaf.ndim, 2), leaf.numel() == 0, leaf.dtype
        return (type(leaf), leaf < 0) if type(leaf) in (int, float) else str(leaf)

    paths, leaves, _ = optree.tree_flatten_with_path((sample.input, sample.args, sample.kwargs), none_is_leaf=True)
    return frozenset(zip(paths, map(describe, leaves)))


def samples_of(entry, dtype, most):
    """At most `most`, beginning with the fullest, and each adding the most traits that the earlier ones lack."""
    torch.manual_seed(0)
    differentiable = dtype.is_floating_point and entry.supports_autograd
    samples = list(entry.sample_inputs("cpu", dtype, requires_grad=differentiable))
    kinds, seen, chosen = dict(enumerate(map(_kind, samples))), set(), []

    def worth(place):
        first = samples[place].input
        size = first.numel() if isinstance(first, torch.Tensor) else 2
        return not chosen and size > 1, len(kinds[place] - seen), min(size, 30), place

    while kinds and len(chosen) < most:
        chosen.append(max(kinds, key=worth))
        seen |= kinds.pop(chosen[-1])
    return [(place, samples[place]) for place in chosen]


def prepare(entry, label, sample):
    """It raises if the sample is refused."""
    call = Call(entry, sample)
    given = call.tensors
    tensors = [t.detach().clone() if t.is_sparse_csr else t.detach().contiguous().clone() for t in given]
    sources = [place for place, t in enumerate(given) if t.requires_grad and t.is_floating_point()]
    leaves = [t.clone().requires_grad_(place in sources) for place, t in enumerate(tensors)]
    with Draws() as draws:
        outputs = call(*[t.clone() for t in leaves])
    function, _ = pag.from_torch(call, *[t.clone() for t in tensors])
    generator = torch.Generator().manual_seed(0)
    seeds = {
        place: torch.randn(y.shape, generator=generator).to(y.dtype)
        for place, y in enumerate(outputs)
        if y.requires_grad and sources
    }
    gradients = []
    if seeds:
        chosen = [outputs[place] for place in seeds], [leaves[place] for place in sources]
        gradients = torch.autograd.grad(*chosen, list(seeds.values()), allow_unused=True, materialize_grads=True)
    inputs, expected, gradients = ([_array(t.to_dense()) for t in part] for part in (tensors, outputs, gradients))
    seeds = {place: _array(seed) for place, seed in seeds.items()}
    is_determined = not draws.found and "empty" not in entry.name
    return Case(name_of(entry), label, function, inputs, sources, seeds, expected, gradients, is_determined)


def run(cases):
    """Each case's outputs and gradients, or what it raised. They share a graph unless one raises."""
    try:
        with pag.compile(lambda given: [case.emit(*each) for case, each in zip(cases, given)]) as compiled:
            return compiled([(case.inputs, case.seeds) for case in cases])
    except Exception as error:
        half = len(cases) // 2
        return run(cases[:half]) + run(cases[half:]) if half else [error]
