# Weight gradients: dw[i][k] = the sum, over columns j and lanes, of dy[i][j] * x[k][j].
#
# `dy` and `x` are the forward product's `c` and `b`. The columns are cut into `shares`, each with
# a copy of dw to itself, and the copies are added in order afterwards.

cdef enum:
    SPAN = DEPTH // LANES  # columns whose lanes make one full-depth product
    DOT_SPAN = 256         # columns between sums across lanes


cdef inline vec term(const vec* row, const index* columns, index j, index count, index later,
                     bint in_pairs) noexcept nogil:
    """The jth of a row's `count` columns, or of their pairs. The same is prefetched of a `later` row."""
    if not in_pairs:
        return fetching(at(row, columns[j]), later)
    cdef vec second = fetching(at(row, columns[2 * j + 1]), later) if 2 * j + 1 < count else splat(0)
    return neighbours_paired(fetching(at(row, columns[2 * j]), later), second)


cdef Scalars lined_up(Matrix dy, index rows, index count, vec* data, bint in_pairs) noexcept nogil:
    """Copy the terms of each row of `dy` side by side."""
    cdef index i, j, later, terms = blocks(count, 1 + in_pairs)
    for i in range(rows):
        later = dy.rows[min(i + 8, rows - 1)] - dy.rows[i]
        for j in range(terms):
            data[i * terms + j] = term(at(dy.data, dy.rows[i]), dy.columns, j, count, later, in_pairs)
    return Scalars(<float*>data, terms * LANES, 1, BFLOAT16 if in_pairs else FLOAT32)


cdef Matrix turn(Matrix x, index rows, index count, vec* data, index* data_columns, bint in_pairs) noexcept nogil:
    """Transpose `x` into panels that have its rows in the lanes, and a row for each (term, lane)."""
    cdef index block, i, j, later, terms = blocks(count, 1 + in_pairs)
    cdef Matrix turned = panels(data, data_columns, blocks(rows, LANES), terms * LANES)
    cdef vec[LANES] square
    cdef const vec* source[LANES]
    cdef vec* target
    for block in range(blocks(rows, LANES)):
        for i in range(LANES):
            source[i] = at(x.data, x.rows[min(block * LANES + i, rows - 1)])
        target = at(data, data_columns[block])
        later = x.rows[min((block + 1) * LANES, rows - 1)] - x.rows[block * LANES]
        for j in range(terms):
            for i in range(LANES):
                square[i] = term(source[i], x.columns, j, count, later, in_pairs)
            transpose(square)
            for i in range(LANES):
                target[(j * LANES + i) * TILE_COLUMNS] = square[i]
    return turned


cdef class WeightGradient(Kernel):
    """An item is a `block` of one channel group's dw, in one share."""

    cdef Matrix dy, x
    cdef float* dw
    cdef index rows, depth, columns, dy_group, x_group, channel_groups, shares, block_rows, block_depth

    def __init__(self, dy, dy_layout, x, x_layout, dw, index channel_groups, index shares, block):
        self.rows, self.depth, self.columns = len(dy_layout[0]), len(x_layout[0]), len(x_layout[1])
        self.dy, self.x = matrix(self, dy, dy_layout, channel_groups), matrix(self, x, x_layout, channel_groups)
        self.dw = floats(dw, shares * channel_groups * self.rows * self.depth)
        self.dy_group, self.x_group = dy_layout[2], x_layout[2]
        self.channel_groups, self.shares = channel_groups, shares
        self.block_rows, self.block_depth = block
        self.items = shares * channel_groups * blocks(self.rows, self.block_rows) * blocks(self.depth, self.block_depth)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef index across = blocks(self.depth, self.block_depth), down = blocks(self.rows, self.block_rows)
        cdef index item, copy, share, start, row, k
        cdef Matrix dy, x
        for item in range(first, last):
            k, row = item % across * self.block_depth, item // across % down * self.block_rows
            copy = item // across // down
            share = copy // self.channel_groups
            start = self.columns * share // self.shares
            dy, x = corner(self.dy, row, start), corner(self.x, k, start)
            dy.data += copy % self.channel_groups * self.dy_group
            x.data += copy % self.channel_groups * self.x_group
            self.block(
                dy, x, self.dw + (copy * self.rows + row) * self.depth + k,
                min(self.block_rows, self.rows - row), min(self.block_depth, self.depth - k),
                self.columns * (share + 1) // self.shares - start, <vec*>scratch,
            )

    cdef void block(self, Matrix dy, Matrix x, float* dw, index rows, index depth, index columns,
                    vec* scratch) noexcept nogil:
        pass


cdef class WideWeightGradient(WeightGradient):
    """For wide layers: transposes `x` and uses the forward tile, with the weights in the lanes.

    The tile reads `dy` where it lies. Only small planes, and pairs, are copied together first.
    """

    cdef Matrix sums  # a layout in scratch memory
    cdef index width, span
    cdef index pitch  # floats between the rows of `dy`, if it can be read in place
    cdef Format format

    def __init__(self, str format="float32", **arguments):
        super().__init__(**arguments)
        self.width = blocks(self.block_depth, LANES * TILE_COLUMNS) * TILE_COLUMNS
        self.sums = row_major(self, self.block_rows, self.width)
        self.span, self.format = min(<index>SPAN, self.columns) + 1, FORMATS[format]
        gaps = np.unique(np.diff(arguments["dy_layout"][0]))
        self.pitch = gaps[0] * LANES if len(gaps) == 1 and self.format == FLOAT32 else 0
        self.scratch = (self.block_rows * (self.width + self.span) + self.width * (DEPTH + 2)) * sizeof(vec)

    cdef void block(self, Matrix dy, Matrix x, float* dw, index rows, index depth, index columns,
                    vec* scratch) noexcept nogil:
        cdef Matrix turned, sums = Matrix(scratch, self.sums.rows, self.sums.columns)
        cdef vec* dy_copy = scratch + self.block_rows * self.width
        cdef vec* x_copy = dy_copy + self.block_rows * self.span
        cdef Scalars slopes
        cdef index i, count, done = 0
        cdef index* x_columns = <index*>(x_copy + self.width * (DEPTH + 1))
        cdef bint in_pairs = self.format != FLOAT32
        while done < columns:
            count = side_by_side(dy, done, min(columns - done, <index>(2 * SPAN)))
            if self.pitch and 2 * count >= SPAN:
                count = take(count, SPAN)
                slopes = Scalars(<float*>at(dy.data, dy.rows[0] + dy.columns[done]), self.pitch, 1, FLOAT32)
            elif is_integer(self.format):
                count = take(columns - done, 2 * SPAN)
                slopes = rounded_rows(corner(dy, 0, done), rows, count, dy_copy, self.format)
            else:
                count = take(columns - done, SPAN * (1 + in_pairs))
                slopes = lined_up(corner(dy, 0, done), rows, count, dy_copy, in_pairs)
            if is_integer(self.format):
                turned = rounded_and_turned(corner(x, 0, done), depth, count, x_copy, x_columns)
            else:
                turned = turn(corner(x, 0, done), depth, count, x_copy, x_columns, in_pairs)
            multiply(
                slopes, turned, sums,
                rows, blocks(depth, LANES), blocks(count, 1 + in_pairs) * LANES, ADD if done else SET,
            )
            done += count
        for i in range(rows):
            memcpy(dw + i * self.depth, scratch + i * self.width, depth * sizeof(float))


cdef inline void dot_tile(Matrix dy, Matrix x, float* dw, index pitch, index count,
                          const int rows, const int taps) noexcept nogil:
    cdef vec[DOT_ROWS][DOT_COLUMNS] sums
    cdef vec[DOT_ROWS] slope
    cdef const vec* dy_row[DOT_ROWS]
    cdef const vec* x_row[DOT_COLUMNS]
    cdef vec value
    cdef index i, j, k
    for k in range(taps):
        x_row[k] = at(x.data, x.rows[k])
    for i in range(rows):
        dy_row[i] = at(dy.data, dy.rows[i])
        for k in range(taps):
            sums[i][k] = splat(0)
    j = 0
    unroll()
    while j < count:
        for i in range(rows):
            slope[i] = at(dy_row[i], dy.columns[j])[0]
        for k in range(taps):
            value = at(x_row[k], x.columns[j])[0]
            for i in range(rows):
                sums[i][k] += slope[i] * value
        j += 1
    for i in range(rows):
        for k in range(taps):
            dw[i * pitch + k] += lane_sum(sums[i][k])


cdef inline void dot_strip(Matrix dy, Matrix x, float* dw, index pitch, index count, index depth,
                           const int rows) noexcept nogil:
    cdef index k = 0
    while k < depth:
        # Threes use up what fours would leave over.
        if (depth - k) % 4 == 0 or depth - k > 9:
            dot_tile(dy, corner(x, k, 0), dw + k, pitch, count, rows, 4)
            k += 4
        elif depth - k >= 3:
            dot_tile(dy, corner(x, k, 0), dw + k, pitch, count, rows, 3)
            k += 3
        else:
            dot_tile(dy, corner(x, k, 0), dw + k, pitch, count, rows, 1)
            k += 1


cdef class NarrowWeightGradient(WeightGradient):
    """For layers with few channels and many pixels: dot products, summed across lanes now and then."""

    cdef void block(self, Matrix dy, Matrix x, float* dw, index rows, index depth, index columns,
                    vec* scratch) noexcept nogil:
        cdef index i, count, height, done = 0
        cdef Matrix slopes, values
        for i in range(rows):
            memset(dw + i * self.depth, 0, depth * sizeof(float))
        while done < columns:
            count = take(columns - done, DOT_SPAN)
            i = 0
            while i < rows:
                slopes, values = corner(dy, i, done), corner(x, 0, done)
                height = DOT_ROWS if rows - i >= DOT_ROWS and rows - i != DOT_ROWS + 1 else min(rows - i, 2)
                if height == DOT_ROWS:
                    dot_strip(slopes, values, dw + i * self.depth, self.depth, count, depth, DOT_ROWS)
                elif height == 2:
                    dot_strip(slopes, values, dw + i * self.depth, self.depth, count, depth, 2)
                else:
                    dot_strip(slopes, values, dw + i * self.depth, self.depth, count, depth, 1)
                i += height
            done += count


cdef class BiasGradient(Kernel):
    """db[plane] = the sum of that plane of dy. Given `y`, it first undoes a fused ReLU, into `dz`."""

    cdef const vec* dy
    cdef const vec* y
    cdef vec* dz
    cdef float* db
    cdef index size

    def __init__(self, dy, db, index planes, index size, y=None, dz=None):
        self.dy, self.db = vectors(dy, planes * size), floats(db, planes)
        self.y, self.dz = vectors(y, planes * size, True), vectors(dz, planes * size, y is None)
        self.items, self.size, self.grain = planes, size, blocks(STREAM, size + 4)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef index plane, run, start, i
        cdef vec slope, part, other
        cdef Total total
        cdef const vec* dy = self.dy
        cdef const vec* y = self.y
        cdef vec* dz = self.dz
        for plane in range(first, last):
            total, part, other = nothing(), splat(0), splat(0)
            for run in range(blocks(self.size, RUN)):
                start = plane * self.size + run * RUN
                for i in range(start, min(start + RUN, (plane + 1) * self.size)):
                    slope = dy[i]
                    if y:
                        slope = keep(greater(y[i], splat(0)), slope)
                        dz[i] = slope
                    part, other = other, part + slope  # two sums hide the latency of one
                part = other = carry(&total, part + other)
            self.db[plane] = lane_sum(total.sum)
