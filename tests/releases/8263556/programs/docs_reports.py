"""The examples of docs/reports.md."""

import numpy as np

import pag_ipu as pag
from pag_ipu import ops

trainer = pag.Trainer(lambda w, x: ops.tanh(x @ w).mean(), np.ones((64, 64)), pag.optim.Adam(), replicas=2)
report = trainer.report(np.ones((32, 64)))
print(report)
report.save_html("report.html")
assert report.flops["forward"] == 2 * 16 * 64 * 64

try:
    pag.compile(lambda x: ops.log(x - 2), debug_nans=True)(1.0)
except FloatingPointError as error:
    assert "log" in str(error)
else:
    raise AssertionError
