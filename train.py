"""Train a digit classifier on MNIST. This is `tipe train`, and takes all its options: see `python train.py --help`."""

import sys
from pathlib import Path

from tipe.cli import main

MNIST_FOLDER = Path(__file__).parent / "datasets" / "mnist"

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]], default_data=MNIST_FOLDER))
