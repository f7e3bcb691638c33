"""The ops that a graph is made of, one file for each family. Internal: models are written with `tipe.nn`."""

from tipe.ops import activation, arithmetic, boxes, linear, movement, normalization, pooling, resizing
from tipe.ops.base import OPS, Op, op_of
from tipe.ops.builder import Builder, shapes_of
