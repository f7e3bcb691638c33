# Weight gradients: dw[i][k] = the sum, over columns j and lanes, of dy[i][j] * x[k][j].
#
# `dy` and `x` are the forward product's `c` and `b`. The columns are cut into `shares`, each with
# a copy of dw to itself, and the copies are added in order afterwards.

cdef enum:
    SPAN = DEPTH // LANES  # columns whose lanes make one full-depth product
    DOT_SPAN = 256         # columns between sums across lanes


cdef Matrix turn(Matrix x, index rows, index columns, vec* data, index* data_columns) noexcept nogil:
    """Transpose `x` into panels that have its rows in the lanes, and a row for each (column, lane)."""
    cdef Matrix turned = panels(data, data_columns, blocks(rows, LANES), columns * LANES)
    cdef vec[LANES] square
    cdef const vec* source[LANES]
    cdef vec* target
    cdef index block, i, j, later
    for block in range(blocks(rows, LANES)):
        for i in range(LANES):
            source[i] = at(x.data, x.rows[min(block * LANES + i, rows - 1)])
        target = at(data, data_columns[block])
        later = x.rows[min((block + 1) * LANES, rows - 1)] - x.rows[block * LANES]
        for j in range(columns):
            for i in range(LANES):
                square[i] = at(source[i], x.columns[j])[0]
                prefetch(at(source[i], x.columns[j] + later))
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
    """For wide layers: transposes `x` and uses the forward tile, with the weights in the lanes."""

    cdef Matrix sums, slopes  # layouts in scratch memory
    cdef index width, span

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.width = blocks(self.block_depth, LANES * TILE_COLUMNS) * TILE_COLUMNS
        self.sums = row_major(self, self.block_rows, self.width)
        self.span = min(<index>SPAN, self.columns)
        self.slopes = row_major(self, self.block_rows, self.span)
        self.scratch = (self.block_rows * (self.width + self.span) + self.width * (DEPTH + 1)) * sizeof(vec)

    cdef void block(self, Matrix dy, Matrix x, float* dw, index rows, index depth, index columns,
                    vec* scratch) noexcept nogil:
        cdef Matrix turned, sums = Matrix(scratch, self.sums.rows, self.sums.columns)
        cdef vec* dy_copy = scratch + self.block_rows * self.width
        cdef vec* x_copy = dy_copy + self.block_rows * self.span
        cdef index i, count, done = 0
        while done < columns:
            count = take(columns - done, SPAN)
            gathered(corner(dy, 0, done), Matrix(dy_copy, self.slopes.rows, self.slopes.columns), rows, count)
            turned = turn(corner(x, 0, done), depth, count, x_copy, <index*>(x_copy + self.width * DEPTH))
            multiply(
                Scalars(<float*>dy_copy, self.span * LANES, 1), turned, sums,
                rows, blocks(depth, LANES), count * LANES, ADD if done else SET,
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
