"""The forms in which the contents of a source of data are handed to the loader."""

from pathlib import Path
from typing import NamedTuple

from tipe.data.dataset import Dataset
from tipe.data.raw import Listing, RawSplit


class ImageListings(NamedTuple):
    """A data set of image files that have not been decoded yet.

    Attributes:
        root: The folder that all the files lie under.
        listings: The files and labels of each split, by the split's name.
    """

    root: Path
    listings: dict[str, Listing]


class Arrays(NamedTuple):
    """A data set whose images are already in memory as arrays.

    Attributes:
        parts: The images and labels of each split, by the split's name.
    """

    parts: dict[str, RawSplit]


# A layout that belongs to one task, as those of boxes and masks do, gives finished data sets by the split's name.
Contents = ImageListings | Arrays | dict[str, Dataset]
