"""The ops that the core calls but does not define. Importing `pag_ipu.ops` fills this in."""

from types import SimpleNamespace
from typing import Any

library: Any = SimpleNamespace()
