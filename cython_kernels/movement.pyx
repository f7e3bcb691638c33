# Kernels that move vectors about. With the batch in the lanes, none of this needs a shuffle.


cdef class Gather(Kernel):
    """y[i] = scale * the sum of x[sources[starts[i] : starts[i + 1]]], or `fill` if there is none.

    Slices, transposes, pads, broadcasting, sums and all their gradients are this. Each element that the tables count
    is a stretch of `length` vectors, such as a whole plane.
    """

    cdef const vec* x
    cdef vec* y
    cdef const index* starts
    cdef const index* sources
    cdef index count, x_size, length
    cdef float scale, fill

    def __init__(self, x, index x_size, y, index bundles, starts, sources, index length=1, float scale=1, float fill=0):
        if reach(sources) > x_size:
            raise ValueError("a table points outside its sample")
        self.count, self.x_size, self.length = len(starts) - 1, x_size * length, length
        self.x, self.y = vectors(x, bundles * self.x_size), vectors(y, bundles * self.count * length)
        self.starts, self.sources = table(self, starts), table(self, sources, length)
        self.scale, self.fill = scale, fill
        self.items = bundles * self.count
        self.grain = blocks(STREAM, length * (1 + len(sources) // self.count))

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        if self.length == 1:  # which gets a loop of its own
            self.gather(first, last, 1)
        else:
            self.gather(first, last, self.length)

    cdef inline void gather(self, index first, index last, const index length) noexcept nogil:
        cdef const index* starts = self.starts
        cdef const index* sources = self.sources
        cdef vec total, scale = splat(self.scale), fill = splat(self.fill)
        cdef const vec* x
        cdef vec* y
        cdef index bundle, i, j, k, start, end
        for bundle in range(first // self.count, blocks(last, self.count)):
            x = self.x + bundle * self.x_size
            for i in range(max(0, first - bundle * self.count), min(self.count, last - bundle * self.count)):
                y, start, end = self.y + (bundle * self.count + i) * length, starts[i], starts[i + 1]
                if start == end:
                    for k in range(length):
                        y[k] = fill
                    continue
                for k in range(length):
                    total = x[sources[start] + k]
                    for j in range(start + 1, end):
                        total += x[sources[j] + k]
                    y[k] = total * scale


cdef class Frame(Kernel):
    """Copy each plane of `x` into a larger one of zeros, at `corner`; or, with `crop`, back out."""

    cdef vec* x
    cdef vec* framed
    cdef index height, width, full_height, full_width, corner
    cdef bint crop

    def __init__(self, x, framed, index planes, shape, full_shape, corner, bint crop=False):
        self.height, self.width = shape
        self.full_height, self.full_width = full_shape
        self.x, self.crop = vectors(x, planes * self.height * self.width), crop
        self.framed = vectors(framed, planes * self.full_height * self.full_width)
        self.corner = corner[0] * self.full_width + corner[1]
        self.items, self.grain = planes, blocks(STREAM, self.full_height * self.full_width)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef index plane, row, column, width = self.width, size = self.full_height * self.full_width
        cdef vec* inner
        cdef vec* outer
        for plane in range(first, last):
            if not self.crop:
                clear(self.framed + plane * size, size)
            for row in range(self.height):
                inner = self.x + (plane * self.height + row) * width
                outer = self.framed + plane * size + self.corner + row * self.full_width
                for column in range(width):
                    if self.crop:
                        inner[column] = outer[column]
                    else:
                        outer[column] = inner[column]


cdef class Fill(Kernel):
    """Each plane of `y` becomes its channel's `bias`, or 0."""

    cdef vec* y
    cdef const float* bias
    cdef index channels, size

    def __init__(self, y, index images, index channels, index size, bias=None):
        self.items, self.grain, self.channels, self.size = images * channels, blocks(4 * STREAM, size), channels, size
        self.y, self.bias = vectors(y, self.items * size), floats(bias, channels, True)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef index plane, i
        cdef vec* y = self.y
        cdef vec value
        for plane in range(first, last):
            value = splat(self.bias[plane % self.channels] if self.bias else 0)
            for i in range(plane * self.size, (plane + 1) * self.size):
                y[i] = value


cdef class Copy(Kernel):
    """y[row][y_start + i] = x[row][x_start + i], for `length` values of i. It joins tensors, and takes them apart."""

    cdef const vec* x
    cdef vec* y
    cdef index length, x_row, y_row

    def __init__(self, x, x_layout, y, y_layout, index rows, index length):
        (x_start, self.x_row), (y_start, self.y_row) = x_layout, y_layout
        if x_start + length > self.x_row or y_start + length > self.y_row:
            raise ValueError("a stretch passes the end of its row")
        self.x = vectors(x, rows * self.x_row) + <index>x_start
        self.y = vectors(y, rows * self.y_row) + <index>y_start
        self.length, self.items, self.grain = length, rows * length, 2 * STREAM

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef index row, start, end
        for row in range(first // self.length, blocks(last, self.length)):
            start, end = max(0, first - row * self.length), min(self.length, last - row * self.length)
            memcpy(self.y + row * self.y_row + start, self.x + row * self.x_row + start, (end - start) * sizeof(vec))


cdef class Blend(Kernel):
    """y[line][i][k] = the sum of weights[j] * x[line][sources[j]][k], for j from starts[i] up to starts[i + 1].

    That is linear interpolation along one axis, and its gradient. An item is `inner` values of k.
    """

    cdef const vec* x
    cdef vec* y
    cdef const index* starts
    cdef const index* sources
    cdef const float* weights
    cdef index count, length, inner

    def __init__(self, x, y, index lines, index length, index inner, starts, sources, weights):
        if reach(sources) > length or reach(starts) > len(sources) + 1:
            raise ValueError("a table points outside its line")
        self.count, self.length, self.inner = len(starts) - 1, length, inner
        self.items, self.grain = lines * self.count, blocks(STREAM, inner)
        self.x, self.y = vectors(x, lines * length * inner), vectors(y, self.items * inner)
        self.starts, self.sources = table(self, starts), table(self, sources, inner)
        self.weights = floats(weights, len(sources))

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef index line, i, j, k, inner = self.inner
        cdef const vec* x
        cdef vec* y
        cdef vec total
        for line in range(first // self.count, blocks(last, self.count)):
            x, y = self.x + line * self.length * inner, self.y + line * self.count * inner
            for i in range(max(0, first - line * self.count), min(self.count, last - line * self.count)):
                for k in range(inner):
                    total = splat(0)
                    for j in range(self.starts[i], self.starts[i + 1]):
                        total += splat(self.weights[j]) * x[self.sources[j] + k]
                    y[i * inner + k] = total


cdef class SumRuns(Kernel):
    """y[run] = scale * the sum of that run of x; or, backward, each of the run's x = scale * y[run]."""

    cdef vec* x
    cdef vec* y
    cdef index length
    cdef float scale
    cdef bint is_backward

    def __init__(self, x, y, index runs, index length, float scale, bint is_backward=False):
        self.x, self.y = vectors(x, runs * length), vectors(y, runs)
        self.items, self.grain = runs, blocks(STREAM, length)
        self.length, self.scale, self.is_backward = length, scale, is_backward

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef index run, piece, start, i, length = self.length
        cdef vec part, other
        cdef Total total
        cdef vec* x = self.x
        for run in range(first, last):
            if self.is_backward:
                part = self.y[run] * splat(self.scale)
                for i in range(run * length, (run + 1) * length):
                    x[i] = part
                continue
            total, part, other = nothing(), splat(0), splat(0)
            for piece in range(blocks(length, RUN // 4)):  # they are short, since here the sum is itself the result
                start = run * length + piece * (RUN // 4)
                for i in range(start, min(start + RUN // 4, (run + 1) * length)):
                    part, other = other, part + x[i]  # two sums hide the latency of one
                part = other = carry(&total, part + other)
            self.y[run] = total.sum * splat(self.scale)


cdef class Shuffle(Kernel):
    """Moves between lanes. In each plane, y[i] is the sum of the terms from starts[i] up to starts[i + 1].

    Term j is x[sources[j]] with its lanes in the order patterns[kinds[j]]. Where that has -1 the term has nothing,
    and a lane that no term has anything for gets `fill`.
    """

    cdef const vec* x
    cdef vec* y
    cdef const index* starts
    cdef const index* sources
    cdef const index* kinds
    cdef const float* patterns
    cdef index size, count
    cdef float fill

    def __init__(self, x, y, index planes, index size, starts, sources, kinds, patterns, float fill):
        if reach(sources) > size or reach(kinds) > len(patterns) or reach(patterns) > LANES:
            raise ValueError("a table points outside its plane")
        self.items, self.size, self.count, self.fill = planes, size, len(starts) - 1, fill
        self.x, self.y = vectors(x, planes * size), vectors(y, planes * self.count)
        self.starts, self.sources, self.kinds = table(self, starts), table(self, sources), table(self, kinds, LANES)
        self.tables.append(orders := np.ascontiguousarray(patterns, np.int32))
        self.patterns, self.grain = <float*>address(orders), blocks(STREAM, self.count)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef const index* starts = self.starts
        cdef const index* sources = self.sources
        cdef const index* kinds = self.kinds
        cdef const float* patterns = self.patterns
        cdef const vec* x
        cdef vec* y
        cdef vec total, fill = splat(self.fill)
        cdef bits order, has, filled
        cdef index plane, i, j
        for plane in range(first, last):
            x, y = self.x + plane * self.size, self.y + plane * self.count
            for i in range(self.count):
                total, filled = splat(0), as_bits(splat(0))
                for j in range(starts[i], starts[i + 1]):
                    order = as_bits(load(patterns + kinds[j]))
                    has = (order >> 31) - 1U
                    total += keep(has, reordered(x[sources[j]], order))
                    filled |= has
                y[i] = choose(filled, total, fill)
