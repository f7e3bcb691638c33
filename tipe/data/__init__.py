"""Data sets, from a name, a file, a folder or arrays; and pictures, prepared as a model takes them."""

from tipe.data.loading import NAMES, load
from tipe.data.parts import Data
from tipe.data.samples import prepare
from tipe.dataset import Dataset

__all__ = ["NAMES", "Data", "Dataset", "load", "prepare"]
