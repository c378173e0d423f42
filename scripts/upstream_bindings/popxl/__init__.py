"""Upstream's `popxl` package, read in place from the checkout."""

import os as _os
from pathlib import Path as _Path

_source = _Path(_os.environ["POPART_CHECKOUT"], "python", "popxl", "__init__.py.in")
__path__ = [str(_source.with_name("python_files"))]
exec(compile(_source.read_text(), _source, "exec"))

from . import context as _context  # noqa: E402

# For each op, upstream reads the source of the whole stack, which only its profiler needs.
_context.get_source_location = lambda offset: None
