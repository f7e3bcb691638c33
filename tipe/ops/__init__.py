"""The ops that a graph is made of, with one file for each family. They are internal: write models with `tipe.nn`.

An op computes nothing itself. It checks shapes, and records kernel calls on a tape that `tipe.engine` later runs.
Shapes leave out the batch axis. `tipe.ops.tape` defines the terms that all these files use, such as lane and bundle.
"""

from tipe.ops import (
    across_batch,
    activation,
    arithmetic,
    boxes,
    linear,
    movement,
    normalization,
    pooling,
    resizing,
    volumes,
)
from tipe.ops.base import OPS, Op, op_of
from tipe.ops.builder import Builder, shapes_of
