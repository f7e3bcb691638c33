"""Data sets, from a name, a file, a folder or arrays; and pictures, prepared as a model takes them."""

from tipe.data.assembly import Data
from tipe.data.loading import load, prepare
from tipe.data.sources import NAMES, holds_data
from tipe.dataset import Dataset

__all__ = ["NAMES", "Data", "Dataset", "holds_data", "load", "prepare"]
