"""Runs the `tipe` command when the package is run as `python -m tipe`."""

import sys

from tipe.cli import main

sys.exit(main())
