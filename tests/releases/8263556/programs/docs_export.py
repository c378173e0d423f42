"""The examples of docs/export.md."""

import numpy as np
import onnxruntime

import pag_ipu as pag

x = np.float32([1, 2, 3])
pag.export_onnx(pag.grad(lambda x: (x**3).sum()), [x], "gradient.onnx")
(gradient,) = onnxruntime.InferenceSession("gradient.onnx").run(None, {"input.0": x})
assert np.allclose(gradient, 3 * x**2)
