"""`python -m pag_ipu` is `pag-ipu`."""

import sys

from pag_ipu.cli.main import main

sys.exit(main())
