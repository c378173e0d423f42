"""The examples of docs/ops.md."""

import numpy as np

import pag_ipu as pag
from pag_ipu import ops

gradient = pag.compile(pag.grad(lambda x: ops.where(x > 0, ops.sqrt(x), 0).sum()))
assert gradient(np.array([-1.0, 0.0, 4.0])).tolist() == [0, 0, 0.25]
