# Kernels that move vectors about. With the batch in the lanes, none of this needs a shuffle.


cdef class Gather(Kernel):
    """y[offset + i] = scale * the sum of x[sources[starts[i] : starts[i + 1]]], or `fill` if there is none.

    Slices, transposes, pads, concatenation, broadcasting, sums and all their gradients are this.
    """

    cdef const vec* x
    cdef vec* y
    cdef const index* starts
    cdef const index* sources
    cdef index count, x_size, y_size, offset
    cdef float scale, fill

    def __init__(self, x, index x_size, y, index y_size, index bundles, starts, sources,
                 index offset=0, float scale=1, float fill=0):
        if reach(sources) > x_size or offset + len(starts) - 1 > y_size:
            raise ValueError("a table points outside its sample")
        self.x, self.y = vectors(x, bundles * x_size), vectors(y, bundles * y_size)
        self.x_size, self.y_size, self.offset = x_size, y_size, offset
        self.starts, self.sources = table(self, starts), table(self, sources)
        self.count, self.scale, self.fill = len(starts) - 1, scale, fill
        self.items = bundles * self.count
        self.grain = blocks(STREAM, 1 + len(sources) // self.count)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef const index* starts = self.starts
        cdef const index* sources = self.sources
        cdef vec total, scale = splat(self.scale), fill = splat(self.fill)
        cdef const vec* x
        cdef vec* y
        cdef index bundle, i, j
        for bundle in range(first // self.count, blocks(last, self.count)):
            x, y = self.x + bundle * self.x_size, self.y + bundle * self.y_size + self.offset
            for i in range(max(0, first - bundle * self.count), min(self.count, last - bundle * self.count)):
                if starts[i] == starts[i + 1]:
                    y[i] = fill
                    continue
                total = x[sources[starts[i]]]
                for j in range(starts[i] + 1, starts[i + 1]):
                    total += x[sources[j]]
                y[i] = total * scale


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


cdef class Clear(Kernel):
    """y = 0"""

    cdef vec* y

    def __init__(self, y, index count):
        self.y, self.items, self.grain = vectors(y, count), count, 4 * STREAM

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        clear(self.y + first, last - first)
