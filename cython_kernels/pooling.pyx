# Max and average pooling. An item is one plane.
#
# Along each axis, Python gives every window as (first pixel inside the plane, how many, divisor),
# so padding and ceil_mode never reach the kernels. Every window holds at least one pixel.

cdef struct Reach:
    index first, count, divisor


cdef class Pooling(Kernel):
    cdef vec* x
    cdef vec* y
    cdef const Reach* rows
    cdef const Reach* columns
    cdef index height, width, out_height, out_width, row_step, column_step
    cdef bint is_2x2  # whether 2x2 windows cover the plane exactly

    def __init__(self, x, y, index planes, shape, rows, columns, dilation):
        self.items, (self.height, self.width) = planes, shape
        self.x, self.y = vectors(x, planes * self.height * self.width), vectors(y, planes * len(rows) * len(columns))
        self.rows, self.columns = <const Reach*>table(self, rows), <const Reach*>table(self, columns)
        self.out_height, self.out_width = len(rows), len(columns)
        self.row_step, self.column_step = dilation[0] * self.width, dilation[1]
        self.grain = blocks(STREAM, self.height * self.width)
        self.is_2x2 = tuple(dilation) == (1, 1) and all(
            [size == 2 * len(axis) and np.array_equal(axis[:, 0], range(0, size, 2)) and (axis[:, 1] == 2).all()
             for size, axis in zip(shape, (rows, columns))]
        )

    cdef inline vec* window(self, index plane, index row, index column) noexcept nogil:
        return self.x + (plane * self.height + self.rows[row].first) * self.width + self.columns[column].first


cdef class MaxPool(Pooling):
    """`winners`, if given, notes which pixel of each window won: the first of equals, or -1 for a fused ReLU's zero."""

    cdef vec* winners
    cdef bint relu

    def __init__(self, winners, bint relu, **geometry):
        super().__init__(**geometry)
        self.winners, self.relu = vectors(winners, self.items * self.out_height * self.out_width, True), relu

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        if self.is_2x2:
            self.planes(first, last, True)
        else:
            self.planes(first, last, False)

    cdef inline void planes(self, index first, index last, const bint is_2x2) noexcept nogil:
        cdef index plane, row, column, i, j, out = first * self.out_height * self.out_width
        cdef index down = self.row_step, right = 1 if is_2x2 else self.column_step
        cdef vec best, winner, value, tap, floor = floor_of(self.relu)
        cdef bits wins
        cdef const vec* window
        cdef vec* y = self.y
        cdef vec* winners = self.winners
        for plane in range(first, last):
            for row in range(self.out_height):
                for column in range(self.out_width):
                    window = window + 2 if is_2x2 and column else self.window(plane, row, column)
                    best, winner, tap = floor, splat(-1), splat(0)
                    for i in range(2 if is_2x2 else self.rows[row].count):
                        for j in range(2 if is_2x2 else self.columns[column].count):
                            value = window[i * down + j * right]
                            wins = greater(value, best)
                            winner = at_least(winner, keep(wins, tap + splat(1)) - splat(1))
                            best = as_vec(as_bits(at_least(best, value)) | ~equal(value, value))  # a NaN stays
                            tap += splat(1)
                    y[out] = best
                    if winners:
                        winners[out] = winner
                    out += 1


cdef class MaxPoolBackward(Pooling):
    """`x` receives the gradient that `y` holds."""

    cdef const vec* winners

    def __init__(self, winners, **geometry):
        super().__init__(**geometry)
        self.winners = vectors(winners, self.items * self.out_height * self.out_width)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        if self.is_2x2:
            self.planes(first, last, True)
        else:
            self.planes(first, last, False)

    cdef inline void planes(self, index first, index last, const bint is_2x2) noexcept nogil:
        cdef index plane, row, column, i, j, out = first * self.out_height * self.out_width
        cdef index down = self.row_step, right = 1 if is_2x2 else self.column_step
        cdef vec slope, winner, part, tap
        cdef vec* window
        for plane in range(first, last):
            if not is_2x2:
                clear(self.x + plane * self.height * self.width, self.height * self.width)
            for row in range(self.out_height):
                for column in range(self.out_width):
                    window = window + 2 if is_2x2 and column else self.window(plane, row, column)
                    slope, winner, tap = self.y[out], self.winners[out], splat(0)
                    for i in range(2 if is_2x2 else self.rows[row].count):
                        for j in range(2 if is_2x2 else self.columns[column].count):
                            part = keep(equal(winner, tap), slope)
                            window[i * down + j * right] = part if is_2x2 else window[i * down + j * right] + part
                            tap += splat(1)
                    out += 1


cdef class AveragePool(Pooling):
    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef index plane, row, column, i, j, out = first * self.out_height * self.out_width
        cdef const vec* window
        cdef vec part
        cdef Total total
        for plane in range(first, last):
            for row in range(self.out_height):
                for column in range(self.out_width):
                    window, total, part = self.window(plane, row, column), nothing(), splat(0)
                    for i in range(self.rows[row].count):
                        for j in range(self.columns[column].count):
                            part += window[i * self.row_step + j * self.column_step]
                            if j % 32 == 31:
                                part = carry(&total, part)
                    part += total.sum
                    self.y[out] = part / splat(<float>self.rows[row].divisor * self.columns[column].divisor)
                    out += 1


cdef class AveragePoolBackward(Pooling):
    """`x` receives the gradient that `y` holds."""

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef index plane, row, column, i, j, out = first * self.out_height * self.out_width
        cdef vec* window
        cdef vec part
        for plane in range(first, last):
            clear(self.x + plane * self.height * self.width, self.height * self.width)
            for row in range(self.out_height):
                for column in range(self.out_width):
                    window = self.window(plane, row, column)
                    part = self.y[out] / splat(<float>self.rows[row].divisor * self.columns[column].divisor)
                    for i in range(self.rows[row].count):
                        for j in range(self.columns[column].count):
                            window[i * self.row_step + j * self.column_step] += part
                    out += 1
