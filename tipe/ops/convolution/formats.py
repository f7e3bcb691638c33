"""Chooses the number format of a matrix product from its shape, and brings the weights into that format.

A format of 16 bits halves the multiplications, but each operand must be rounded first. So it pays only where an operand
is used often enough.
"""

import numpy as np

from tipe.ops.tape import Buffer, Tape, Weight
from tipe.support.chunks import ceil_div

FLOAT32 = "float32"
BFLOAT16 = "bfloat16"
# The least rows, depth and columns of a product in 16 bits. The depth is also two of the widest vectors.
FEWEST_ROWS = 32
LEAST_DEPTH = 32
FEWEST_COLUMNS = 16
LEAST_GRADIENT_SIDE = 32  # of a weight's gradient in 16 bits


def format_for(tape: Tape, rows: int, depth: int, columns: int) -> str:
    """Return the format for weights of `rows` by `depth`, times so many `columns` of vectors."""
    pays = rows >= FEWEST_ROWS and depth >= LEAST_DEPTH and columns >= FEWEST_COLUMNS
    return tape.narrow_formats[0] if tape.narrow_formats and pays and depth % 2 == 0 else FLOAT32


def weight_gradient_format(tape: Tape, rows: int, depth: int, columns: int) -> str:
    """Return the format for the gradient of weights of `rows` by `depth`, which is a sum over so many `columns`."""
    pays = min(rows, depth) >= LEAST_GRADIENT_SIDE and columns >= FEWEST_COLUMNS
    return tape.narrow_formats[0] if tape.narrow_formats and pays else FLOAT32


def prepared_weights(
    tape: Tape, weight: Weight, shape: tuple[int, int, int], number_format: str, is_transposed: bool
) -> Buffer | np.ndarray:
    """Record what turns weights of (groups, rows, depth) into a product's first operand, and return that.

    Training changes the weights, so it does this for every batch. Otherwise once is enough.
    """
    groups, rows, depth = shape
    every_batch = tape.training
    if number_format not in (FLOAT32, BFLOAT16):
        new_rows, new_depth = (depth, rows) if is_transposed else (rows, depth)
        rounded = Buffer(groups * new_rows * tape.kernels.row_floats(number_format, new_depth))
        kernel = "RoundTransposedWeights" if is_transposed else "RoundWeights"
        tape.call_on_weights(
            kernel, every_batch, w=weight.data, y=rounded, groups=groups, rows=new_rows, depth=new_depth
        )
        return rounded

    weights = weight.data
    if is_transposed:
        weights = Buffer(weight.size)
        tape.call_on_weights(
            "Transpose", every_batch, x=weight.data, y=weights, matrices=groups, rows=rows, columns=depth
        )
    if number_format == FLOAT32:
        return weights
    pairs = Buffer(ceil_div(weight.size, 2 * tape.lanes) * tape.lanes)
    tape.call_on_weights("PairUp", every_batch, w=weights, y=pairs, size=weight.size)
    return pairs
