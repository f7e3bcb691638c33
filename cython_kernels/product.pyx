# The matrix product behind dense layers and convolutions: c[i][j] = sum over k of a[i][k] * b[k][j].
#
# `a` holds weights, which are broadcast; `b` and `c` hold vectors and are addressed through offset
# tables. A convolution is the case in which b's rows are kernel taps and its columns pixels. Its
# input gradient swaps the roles of `b` and `c`, and adds where taps overlap.

cdef enum:
    WIDEST = 256  # columns of `b` in use at a time, at most
    PAGE = 4096   # bytes

cdef enum Format:  # of the operands. In all but the first, an element of `a` and a lane of `b` hold two steps
    FLOAT32, BFLOAT16, INT16, INT16_VNNI

FORMATS = {"float32": FLOAT32, "bfloat16": BFLOAT16, "int16": INT16, "int16-vnni": INT16_VNNI}

cdef struct Scalars:  # element (i, k) is data[i * row + k * step]
    const float* data
    index row, step
    Format format

cdef struct Matrix:  # element (i, j) is at(data, rows[i] + columns[j])
    vec* data
    const index* rows
    const index* columns

cdef struct Finish:  # what becomes of a sum: c = max((c if add else 0) + bias + sum, floor)
    const float* bias
    bint add
    float floor

cdef Finish SET = Finish(NULL, False, -math.INFINITY)
cdef Finish ADD = Finish(NULL, True, -math.INFINITY)
cdef index[DEPTH + 1] PANEL_ROWS = [k * TILE_COLUMNS * sizeof(vec) for k in range(DEPTH + 1)]


def narrow_formats():
    """The formats of 16 bits that this build multiplies faster than float32 on this processor, fastest first."""
    usable = {"bfloat16": amx_is_granted(), "int16-vnni": VNNI, "int16": MULTIPLIES_PAIRS}
    return [name for name in usable if usable[name]]


cdef inline bint is_integer(Format format) noexcept nogil:
    return format == INT16 or format == INT16_VNNI


cdef Matrix matrix(Kernel owner, data, layout, index channel_groups) except *:
    """A Matrix from a buffer and its (rows, columns, step between channel groups)."""
    rows, columns, step = layout
    cdef index size = reach(rows) + reach(columns) - 1 + (channel_groups - 1) * step
    return Matrix(vectors(data, size), offsets(owner, rows), offsets(owner, columns))


cdef Matrix row_major(Kernel owner, index rows, index columns) except *:
    """The tables of a matrix in scratch memory."""
    return Matrix(NULL, offsets(owner, np.arange(rows) * columns), offsets(owner, np.arange(columns)))


cdef inline Matrix corner(Matrix m, index row, index column) noexcept nogil:
    return Matrix(m.data, m.rows + row, m.columns + column)


cdef inline index side_by_side(Matrix m, index column, index most) noexcept nogil:
    """How many columns, from this one on, are neighbours in memory."""
    cdef index count = 1
    while count < most and m.columns[column + count] == m.columns[column] + count * <index>sizeof(vec):
        count += 1
    return count


cdef inline index take(index left, index most) noexcept nogil:
    """The size of the next tile. The last two are evened out, since a thin tile waits on latency."""
    return left if left <= most else most if left >= 2 * most else (left + 1) // 2


cdef inline void add_step(vec[TILE_ROWS][TILE_COLUMNS] sums, Scalars a, vec** source, index offset, index k,
                          const int rows, const int columns, const Format format) noexcept nogil:
    """Add step `k` to a tile's sums. Each column's vector of `b` is at that `offset` from its `source`."""
    cdef vec[TILE_COLUMNS] x
    cdef vec w
    cdef index i, j
    for j in range(columns):
        x[j] = at(source[j], offset)[0]
    for i in range(rows):
        if format == FLOAT32:
            w = splat(a.data[i * a.row + k * a.step])
            for j in range(columns):
                sums[i][j] += w * x[j]
        else:
            w = splat_pair(a.data + i * a.row + k)
            for j in range(columns):
                sums[i][j] = add_pair_products(sums[i][j], w, x[j], format == INT16_VNNI)


cdef inline void tile(Scalars a, Matrix b, Matrix c, index depth, Finish ending,
                      const int rows, const int columns, const Format format) noexcept nogil:
    """A block of `c` small enough to be summed in registers. Integer operands have their units as one more step."""
    cdef vec[TILE_ROWS][TILE_COLUMNS] sums
    cdef vec* source[TILE_COLUMNS]
    cdef index[TILE_COLUMNS] target
    cdef vec* row
    cdef index i, j, k
    for j in range(columns):
        source[j] = at(b.data, b.columns[j])
    for i in range(rows):
        for j in range(columns):
            sums[i][j] = splat(ending.bias[i] if ending.bias and format == FLOAT32 else 0)
    if depth >= 16:  # long enough for `c` to get on its way from memory
        for i in range(rows):
            for j in range(columns):
                prefetch(at(c.data, c.rows[i] + c.columns[j]))
    k = 0
    if format == FLOAT32:
        unroll()
        while k < depth:
            add_step(sums, a, source, b.rows[k], k, rows, columns, format)
            k += 1
    else:  # unrolled by hand, since gcc's own way spills these sums
        while k + 1 < depth:
            add_step(sums, a, source, b.rows[k], k, rows, columns, format)
            add_step(sums, a, source, b.rows[k + 1], k + 1, rows, columns, format)
            k += 2
        if k < depth:
            add_step(sums, a, source, b.rows[k], k, rows, columns, format)
    for j in range(columns):
        target[j] = c.columns[j]
    for i in range(rows):
        row = at(c.data, c.rows[i])
        for j in range(columns):
            if format != FLOAT32:
                sums[i][j] = sum_as_floats(sums[i][j]) * at(source[j], b.rows[depth])[0]
                sums[i][j] = sums[i][j] * splat(a.data[i * a.row + depth]) + splat(ending.bias[i] if ending.bias else 0)
            if ending.add:
                sums[i][j] += at(row, target[j])[0]
            at(row, target[j])[0] = at_least(sums[i][j], splat(ending.floor))


cdef inline void strip_of(Scalars a, Matrix b, Matrix c, index columns, index depth, Finish ending,
                          const int rows, const Format format) noexcept nogil:
    cdef index i, k, j = 0, sent = 0
    while j + TILE_COLUMNS <= columns:
        if sent < depth:  # before each of the first tiles, send for a part of the next strip of `a`
            for i in range(rows, 2 * rows):
                for k in range(LANES // 4):
                    prefetch(a.data + i * a.row + (sent + 16 * k) * a.step)
            sent += 4 * LANES
        tile(a, corner(b, 0, j), corner(c, 0, j), depth, ending, rows, TILE_COLUMNS, format)
        j += TILE_COLUMNS
    if TILE_COLUMNS > 2 and j + 2 <= columns:
        tile(a, corner(b, 0, j), corner(c, 0, j), depth, ending, rows, 2, format)
        j += 2
    if j < columns:
        tile(a, corner(b, 0, j), corner(c, 0, j), depth, ending, rows, 1, format)


cdef inline void strip(Scalars a, Matrix b, Matrix c, index columns, index depth, Finish ending,
                       const int rows) noexcept nogil:
    if a.format == FLOAT32:
        strip_of(a, b, c, columns, depth, ending, rows, FLOAT32)
    elif a.format == INT16_VNNI and LANES > 4:
        strip_of(a, b, c, columns, depth, ending, rows, INT16_VNNI)
    else:
        strip_of(a, b, c, columns, depth, ending, rows, INT16)


cdef void strips(Scalars a, Matrix b, Matrix c, index rows, index columns, index depth,
                 Finish ending) noexcept nogil:
    """The product for one block of `b`, which streams past a strip of `a` in L1."""
    cdef index height
    while rows:
        height = take(rows, TILE_ROWS)
        if height == 6:  # each branch compiles a tile of its own height
            strip(a, b, c, columns, depth, ending, 6)
        elif height == 5:
            strip(a, b, c, columns, depth, ending, 5)
        elif height == 4:
            strip(a, b, c, columns, depth, ending, 4)
        elif height == 3:
            strip(a, b, c, columns, depth, ending, 3)
        elif height == 2:
            strip(a, b, c, columns, depth, ending, 2)
        else:
            strip(a, b, c, columns, depth, ending, 1)
        rows -= height
        a.data += height * a.row
        c.rows += height
        if ending.bias:
            ending.bias += height


cdef inline Matrix panels(vec* data, index* columns, index count, index depth) noexcept nogil:
    """A matrix laid out in the order in which tiles read it. Fills in `columns`."""
    cdef index j
    for j in range(count):
        columns[j] = (j // TILE_COLUMNS * TILE_COLUMNS * depth + j % TILE_COLUMNS) * sizeof(vec)
    return Matrix(data, &PANEL_ROWS[0], columns)


cdef inline vec fetching(const vec* x, index later) noexcept nogil:
    """Reads a vector, and sends for one that is needed `later`."""
    prefetch(at(x, later))
    return x[0]


cdef Matrix gathered(Matrix source, index rows, index columns, vec* data, index* data_columns,
                     bint in_pairs) noexcept nogil:
    """Copy `source` into panels of so many `rows`. `in_pairs`, two of its rows become one."""
    cdef Matrix target = panels(data, data_columns, columns, rows)
    cdef const vec* row
    cdef vec x
    cdef index i, j, later, below, step = 1 + in_pairs
    for i in range(rows):
        row, below = at(source.data, source.rows[step * i]), source.rows[step * i + in_pairs] - source.rows[step * i]
        later = source.rows[step * min(i + 8 // step, rows - 1)] - source.rows[step * i]
        for j in range(columns):
            x = fetching(at(row, source.columns[j]), later)
            if in_pairs:
                x = paired(x, fetching(at(row, source.columns[j] + below), later))
            at(target.data, target.rows[i] + target.columns[j])[0] = x
    return target


cdef void multiply(Scalars a, Matrix b, Matrix c, index rows, index columns, index depth, Finish ending,
                   index room=WIDEST * DEPTH, vec* copy=NULL) noexcept nogil:
    """The product at any size, with `room` vectors of `b` in use at a time. They may be put in a `copy` first.

    The `depth` is that of `a`. If that is in pairs, `b` must have the same format, or else the copy gives it that.
    """
    cdef index[WIDEST] copy_columns
    cdef index j, steps, width, count, done = 0
    cdef Matrix part
    cdef Finish stage = ending
    while done < depth:
        steps = take(depth - done, DEPTH)
        width = min(room // TILE_COLUMNS // steps * TILE_COLUMNS, <index>WIDEST)
        stage.floor = ending.floor if done + steps == depth else -math.INFINITY
        j = 0
        while j < columns:
            part, count = corner(b, 2 * done if copy and a.format != FLOAT32 else done, j), min(width, columns - j)
            if copy and is_integer(a.format):
                part = rounded_columns(part, steps, count, copy, copy_columns)
            elif copy:
                part = gathered(part, steps, count, copy, copy_columns, a.format == BFLOAT16)
            if a.format == BFLOAT16:
                amx_strips(a, part, corner(c, 0, j), rows, count, steps, stage)
            else:
                strips(a, part, corner(c, 0, j), rows, count, steps, stage)
            j += count
        stage.bias, stage.add = NULL, True
        a.data += steps * a.step + is_integer(a.format)
        done += steps


cdef bint copying_pays(Matrix b, index rows, index depth) noexcept:
    """Where many tiles read rows that collide in the cache; or each row is a stream, too many to be foreseen."""
    if rows > 4 * TILE_ROWS and depth > 32 and b.rows[depth - 1] > 8 * depth * LANES:
        return True
    return rows > TILE_ROWS and depth > 8 and b.rows[1] - b.rows[0] > 2 * PAGE


cdef class Product(Kernel):
    """c = a @ b + bias for each channel group, with `a` as [channel group][row][depth].

    An item is a `block` of rows by columns. With `add`, blocks must not share elements of `c`.
    `room` is the bytes of `b` that can stay in the cache. `a` is in the `format` already, and `b` in float32.
    """

    cdef const float* a
    cdef Matrix b, c
    cdef Finish ending
    cdef Epilogue last
    cdef Format format
    cdef index rows, columns, depth, pitch, b_group, c_group, block_rows, block_columns, channel_groups, room

    def __init__(self, a, b, b_layout, c, c_layout, index channel_groups, block, index room, bias=None,
                 bint add=False, residual=None, function=None, str format="float32"):
        self.format = FORMATS[format]
        self.rows, self.columns = len(c_layout[0]), len(c_layout[1])
        self.depth = len(b_layout[0]) if self.format == FLOAT32 else pairs_in(len(b_layout[0]))
        self.pitch = row_floats(format, len(b_layout[0]))
        self.a = floats(a, channel_groups * self.rows * self.pitch)
        self.b, self.c = matrix(self, b, b_layout, channel_groups), matrix(self, c, c_layout, channel_groups)
        self.last = epilogue(residual, function, channel_groups * self.rows * self.columns)
        self.ending = Finish(floats(bias, channel_groups * self.rows, True), add, self.last.floor)
        self.b_group, self.c_group, self.channel_groups = b_layout[2], c_layout[2], channel_groups
        self.block_rows, self.block_columns = block
        self.items = channel_groups * blocks(self.rows, self.block_rows) * blocks(self.columns, self.block_columns)
        self.room = max(room // <index>sizeof(vec), <index>(DEPTH * TILE_COLUMNS))
        if self.format != FLOAT32 or copying_pays(self.b, self.block_rows, self.depth):
            self.scratch = (self.room + WIDEST) * sizeof(vec)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef index item, group, row, rows, column, down = blocks(self.rows, self.block_rows)
        cdef Matrix b, c
        cdef Finish ending = self.ending
        for item in range(first, last):
            row, group = item % down * self.block_rows, item // down % self.channel_groups
            column = item // down // self.channel_groups * self.block_columns
            rows = min(self.block_rows, self.rows - row)
            b, c = corner(self.b, 0, column), corner(self.c, row, column)
            b.data += group * self.b_group
            c.data += group * self.c_group
            if self.ending.bias:
                ending.bias = self.ending.bias + group * self.rows + row
            multiply(
                Scalars(self.a + (group * self.rows + row) * self.pitch, self.pitch, 1, self.format), b, c,
                rows, min(self.block_columns, self.columns - column), self.depth, ending,
                self.room, <vec*>scratch if self.scratch else NULL,
            )
            if not self.last.is_floor:
                self.finish_block(c, rows, min(self.block_columns, self.columns - column))

    cdef void finish_block(self, Matrix c, index rows, index columns) noexcept nogil:
        """Each stretch of columns that lie side by side, in each row."""
        cdef index i, start, count, j = 0
        while j < columns:
            count = side_by_side(c, j, columns - j)
            for i in range(rows):
                start = at(c.data, c.rows[i] + c.columns[j]) - self.c.data
                finish(self.last, self.c.data, start, start + count)
            j += count


cdef enum:
    PANEL_COLUMNS = 8  # whose sums stay in registers
    PANEL_DEPTH = 32  # with which a panel stays in the first cache


cdef class LaneProduct(Kernel):
    """c[m] = a[m] @ b[m] where all three are activations, so each lane has matrices of its own.

    `a` and `b` come with (start of each matrix, row stride, column stride). An item is some columns of one matrix.
    Those of `b` are first copied into a panel, since its strides are often powers of two, which thrash the caches.
    """

    cdef const vec* a
    cdef const vec* b
    cdef vec* c
    cdef const index* a_starts
    cdef const index* b_starts
    cdef index a_row, a_step, b_step, b_column, rows, columns, depth

    def __init__(self, a, a_layout, b, b_layout, c, index rows, index columns, index depth):
        self.a = vectors(a, reach(a_layout[0]) - 1 + rows * depth)
        self.b = vectors(b, reach(b_layout[0]) - 1 + depth * columns)
        self.c = vectors(c, len(a_layout[0]) * rows * columns)
        self.a_starts, self.b_starts = table(self, a_layout[0]), table(self, b_layout[0])
        self.a_row, self.a_step = a_layout[1:]
        self.b_step, self.b_column = b_layout[1:]
        self.rows, self.columns, self.depth = rows, columns, depth
        self.items = len(a_layout[0]) * blocks(columns, PANEL_COLUMNS)
        self.grain = blocks(STREAM, rows * depth)
        self.scratch = PANEL_DEPTH * PANEL_COLUMNS * sizeof(vec)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef vec* panel = <vec*>scratch
        cdef index panels = blocks(self.columns, PANEL_COLUMNS)
        cdef index item, matrix, column, width, block, top, depth, i, j, k
        cdef const vec* b
        for item in range(first, last):
            matrix, column = item // panels, item % panels * PANEL_COLUMNS
            width = min(PANEL_COLUMNS, self.columns - column)
            for block in range(blocks(self.depth, PANEL_DEPTH)):
                top = block * PANEL_DEPTH
                depth = min(PANEL_DEPTH, self.depth - top)
                b = self.b + self.b_starts[matrix] + top * self.b_step + column * self.b_column
                for k in range(depth):
                    for j in range(PANEL_COLUMNS):
                        panel[k * PANEL_COLUMNS + j] = b[k * self.b_step + min(j, width - 1) * self.b_column]
                for i in range(self.rows):
                    self.add_row(
                        self.a + self.a_starts[matrix] + i * self.a_row + top * self.a_step, panel, depth,
                        self.c + (matrix * self.rows + i) * self.columns + column, width, block == 0,
                    )

    cdef inline void add_row(
        self, const vec* a, const vec* panel, index depth, vec* c, index width, bint is_first
    ) noexcept nogil:
        cdef vec[PANEL_COLUMNS] sums
        cdef index j, k
        for j in range(PANEL_COLUMNS):
            sums[j] = splat(0)
        for k in range(depth):
            for j in range(PANEL_COLUMNS):
                sums[j] += a[k * self.a_step] * panel[k * PANEL_COLUMNS + j]
        for j in range(PANEL_COLUMNS):
            if j < width:
                c[j] = sums[j] if is_first else c[j] + sums[j]
