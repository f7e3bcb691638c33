"""Data sets, from a name, a file, a folder or arrays; and pictures, prepared as a model takes them."""

from tipe.data.loading import NAMES, load
from tipe.data.samples import prepare
from tipe.dataset import Dataset
from tipe.readers.parts import Data

__all__ = ["NAMES", "Data", "Dataset", "load", "prepare"]
