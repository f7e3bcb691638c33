"""Train a digit classifier on MNIST. This is `tipe train`, and takes all its options: see `python train.py --help`."""

import sys
from pathlib import Path

from tipe.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]], default_data=Path(__file__).parent / "datasets" / "mnist"))
