"""What a part calls but a later part defines. Importing `pag_ipu.ops` and `pag_ipu.control` fills this in."""

from types import SimpleNamespace
from typing import Any

library: Any = SimpleNamespace()
