"""`TensorInfo`: what a model file says of one tensor."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class TensorInfo:
    """The name, shape and type of a tensor in a model file.

    Attributes:
        name: The tensor's name.
        shape: Its sizes, in which one that is left open is a name such as "batch". None if the file does not say.
        dtype: The name of its element type.
    """

    name: str
    shape: tuple[int | str, ...] | None
    dtype: str = "float32"

    @property
    def size(self) -> int:
        """Return the number of elements, counting an open size as 1."""
        return math.prod(size for size in self.shape or () if isinstance(size, int))
