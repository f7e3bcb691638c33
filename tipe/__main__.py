"""`python -m tipe` is the `tipe` command."""

import sys

from tipe.cli import main

sys.exit(main())
