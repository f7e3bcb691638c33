# Rounds the operands of a product to 16-bit integers.
#
# A sum is cut into blocks of up to DEPTH pairs of steps. In a block, each row of `a` and each sample's column of `b` is
# scaled to a Euclidean length of 32,767. By the Cauchy-Schwarz inequality, no sum can then leave 32 bits. The block's
# first half goes into the pairs' low halves. After the pairs comes the block's *unit*, the value that 1 stands for.
# An infinity or a NaN makes the unit one too, and so reaches the result.

cdef enum:
    LENGTH = 32767
    STRIP = 64  # rows of transposed weights that are rounded together

cdef float LEAST_SQUARES = 1e-33  # which every sum of squares starts from. It covers those that underflow


cdef index pairs_in(index depth) except -1:
    if depth % 2 or depth < 2 * LANES:
        raise ValueError(f"a product in 16 bits needs an even depth of at least {2 * LANES}, not {depth}")
    return depth // 2


def row_floats(str format, index depth):
    """The floats that hold one row of a product's first operand."""
    if FORMATS[format] == FLOAT32:
        return depth
    return pairs_in(depth) + (blocks(depth // 2, DEPTH) if is_integer(FORMATS[format]) else 0)


cdef inline vec scale_for(vec squares) noexcept nogil:
    return splat(LENGTH) / root(squares)


cdef inline vec unit_for(vec squares) noexcept nogil:
    return root(squares) * splat(1.0 / LENGTH)


cdef Matrix rounded_columns(Matrix source, index steps, index columns, vec* data, index* data_columns) noexcept nogil:
    """Round `2 * steps` rows of `source` into panels."""
    cdef Matrix target = panels(data, data_columns, columns, steps + 1)
    cdef vec[WIDEST] scales
    cdef const vec* low
    cdef const vec* high
    cdef vec* row
    cdef vec x, y
    cdef index i, j, later
    for j in range(columns):
        scales[j] = splat(LEAST_SQUARES)
    for i in range(0, 2 * steps, 2):
        low, high = at(source.data, source.rows[i]), at(source.data, source.rows[i + 1])
        later = source.rows[min(i + 8, 2 * steps - 2)] - source.rows[i]
        for j in range(columns):
            x, y = fetching(at(low, source.columns[j]), later), fetching(at(high, source.columns[j]), later)
            scales[j] = scales[j] + x * x + y * y
    for j in range(columns):
        at(data, target.rows[steps] + data_columns[j])[0] = unit_for(scales[j])
        scales[j] = scale_for(scales[j])
    for i in range(steps):
        low, high = at(source.data, source.rows[i]), at(source.data, source.rows[steps + i])
        row = at(data, target.rows[i])
        for j in range(columns):
            x, y = at(low, source.columns[j])[0], at(high, source.columns[j])[0]
            at(row, data_columns[j])[0] = rounded_pair(x, y, scales[j])
    return target


cdef inline vec round_row(const vec* row, const index* columns, index count, index later, vec* pairs) noexcept nogil:
    """Round a row's `count` columns with all their lanes as one block, and return its unit."""
    cdef index j, half = count // 2, terms = count - half
    cdef vec x, y, even = splat(LEAST_SQUARES), odd = splat(0)
    for j in range(half):
        x, y = fetching(at(row, columns[2 * j]), later), fetching(at(row, columns[2 * j + 1]), later)
        even += x * x
        odd += y * y
    cdef vec last = at(row, columns[count - 1])[0] if terms > half else splat(0)
    cdef vec squares = splat(lane_sum(even + odd + last * last)), scale = scale_for(squares)
    for j in range(half):
        pairs[j] = rounded_pair(at(row, columns[2 * j])[0], at(row, columns[2 * j + 1])[0], scale)
    if terms > half:
        pairs[half] = rounded_pair(last, splat(0), scale)
    return unit_for(squares)


cdef Scalars rounded_rows(Matrix dy, index rows, index count, vec* data, Format format) noexcept nogil:
    """As `lined_up`, in integers."""
    cdef index i, later, pitch = blocks(count, 2) + 1
    for i in range(rows):
        later = dy.rows[min(i + 4, rows - 1)] - dy.rows[i]
        data[(i + 1) * pitch - 1] = round_row(at(dy.data, dy.rows[i]), dy.columns, count, later, data + i * pitch)
    return Scalars(<float*>data, pitch * LANES, 1, format)


cdef Matrix rounded_and_turned(Matrix x, index rows, index count, vec* data, index* data_columns) noexcept nogil:
    """As `turn`, in integers."""
    cdef index block, i, j, row, later, terms = blocks(count, 2)
    cdef Matrix turned = panels(data, data_columns, blocks(rows, LANES), terms * LANES + 1)
    cdef vec[LANES][DEPTH / LANES] pairs
    cdef vec[LANES] square
    cdef vec unit
    cdef vec* target
    for block in range(blocks(rows, LANES)):
        target = at(data, data_columns[block])
        for i in range(LANES):
            row = min(block * LANES + i, rows - 1)
            later = x.rows[min(row + 4, rows - 1)] - x.rows[row]
            unit = round_row(at(x.data, x.rows[row]), x.columns, count, later, pairs[i])
            (<float*>(target + terms * LANES * TILE_COLUMNS))[i] = (<float*>&unit)[0]
        for j in range(terms):
            for i in range(LANES):
                square[i] = pairs[i][j]
            transpose(square)
            for i in range(LANES):
                target[(j * LANES + i) * TILE_COLUMNS] = square[i]
    return turned


cdef class RoundWeights(Kernel):
    """Weights of [group][row][depth] as a product's first operand in integers."""

    cdef const float* w
    cdef float* y
    cdef index rows, pairs, pitch

    def __init__(self, w, y, index groups, index rows, index depth):
        self.rows, self.pairs, self.pitch = rows, pairs_in(depth), row_floats("int16", depth)
        self.w, self.y = floats(w, groups * rows * depth), floats(y, groups * rows * self.pitch)
        self.items, self.grain = groups * rows, blocks(STREAM * LANES, depth)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef const float* w = self.w + first * 2 * self.pairs
        cdef float* y = self.y + first * self.pitch
        cdef index _, steps, left
        for _ in range(first, last):
            left = self.pairs
            while left:
                steps = take(left, DEPTH)
                round_block(w, steps, y)
                w += 2 * steps
                y += steps + 1
                left -= steps


cdef inline void round_block(const float* w, index steps, float* y) noexcept nogil:
    """The last vector starts early, and repeats some steps."""
    cdef index i, k, last = blocks(steps, LANES) - 1
    cdef vec low, high, lows = splat(LEAST_SQUARES), highs = splat(0)
    cdef bits is_new
    for i in range(last + 1):
        k = min(i * LANES, steps - LANES)
        is_new = greater(lane_numbers(), splat(i * LANES - k - 1))
        low, high = keep(is_new, load(w + k)), keep(is_new, load(w + steps + k))
        lows += low * low
        highs += high * high
    cdef vec squares = splat(lane_sum(lows + highs)), scale = scale_for(squares), unit = unit_for(squares)
    for i in range(last + 1):
        k = min(i * LANES, steps - LANES)
        store(y + k, rounded_pair(load(w + k), load(w + steps + k), scale))
    y[steps] = (<float*>&unit)[0]


cdef class RoundTransposedWeights(RoundWeights):
    """The same, from weights of [group][depth][row]. An item is a STRIP of rows, which lie in the lanes."""

    def __init__(self, w, y, index groups, index rows, index depth):
        if rows < LANES:
            raise ValueError(f"expected at least {LANES} rows, not {rows}")
        super().__init__(w, y, groups, rows, depth)
        self.items, self.grain = groups * blocks(rows, STRIP), blocks(STREAM * LANES, depth * STRIP)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef index item, group, row, steps, left, strips = blocks(self.rows, STRIP)
        cdef const float* w
        cdef float* y
        for item in range(first, last):
            group, row = item // strips, item % strips * STRIP
            w, y = self.w + group * 2 * self.pairs * self.rows, self.y + group * self.rows * self.pitch
            left = self.pairs
            while left:
                steps = take(left, DEPTH)
                self.round_strip(w, steps, y, row, min(row + STRIP, self.rows))
                w += 2 * steps * self.rows
                y += steps + 1
                left -= steps

    cdef void round_strip(self, const float* w, index steps, float* y, index first, index last) noexcept nogil:
        """One block of some rows. The last vector of rows, and the last square of steps, start early."""
        cdef vec[STRIP / LANES] squares
        cdef vec[LANES] square
        cdef vec x, scale, units
        cdef index i, j, k, part, row, count = blocks(last - first, LANES), rows = self.rows
        for j in range(count):
            squares[j] = splat(LEAST_SQUARES)
        for k in range(2 * steps):
            for j in range(count):
                row = min(first + j * LANES, rows - LANES)
                prefetch(w + min(k + 12, 2 * steps - 1) * rows + row)
                x = load(w + k * rows + row)
                squares[j] += x * x
        for j in range(count):
            row = min(first + j * LANES, rows - LANES)
            scale, units = scale_for(squares[j]), unit_for(squares[j])
            for part in range(blocks(steps, LANES)):
                k = min(part * LANES, steps - LANES)
                for i in range(LANES):
                    x = load(w + (k + i) * rows + row)
                    square[i] = rounded_pair(x, load(w + (steps + k + i) * rows + row), scale)
                transpose(square)
                for i in range(LANES):
                    if row + i >= first:
                        store(y + (row + i) * self.pitch + k, square[i])
            for i in range(max(first - row, 0), LANES):
                y[(row + i) * self.pitch + steps] = (<float*>&units)[i]
