# Kernels on weights, which are plain floats rather than lanes.


cdef class Spread(Kernel):
    """Make a weight an activation, the same in every sample."""

    cdef const float* w
    cdef vec* y
    cdef index size

    def __init__(self, w, y, index bundles, index size):
        self.size, self.items, self.grain = size, bundles * size, STREAM
        self.w, self.y = floats(w, size), vectors(y, self.items)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef index bundle, i
        for bundle in range(first // self.size, blocks(last, self.size)):
            for i in range(max(first, bundle * self.size), min(last, (bundle + 1) * self.size)):
                self.y[i] = splat(self.w[i - bundle * self.size])


cdef class AddShares(Kernel):
    """total (+)= parts[0] + parts[1] + ..., in that order."""

    cdef const float* parts
    cdef float* total
    cdef index shares, size
    cdef bint add

    def __init__(self, parts, total, index shares, index size, bint add):
        self.parts, self.total = floats(parts, shares * size), floats(total, size)
        self.shares, self.size, self.add = shares, size, add
        self.items, self.grain = blocks(size, 256), blocks(STREAM * LANES // 256, shares)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef index item, share, i, count
        cdef const float* part
        cdef float* total
        for item in range(first, last):
            total, count = self.total + item * 256, min(256, self.size - item * 256)
            if not self.add:
                memset(total, 0, count * sizeof(float))
            for share in range(self.shares):
                part = self.parts + share * self.size + item * 256
                for i in range(count):
                    total[i] += part[i]


cdef class FoldBatchNorm(Kernel):
    """The weights and bias of one layer that does what a layer and the BatchNorm after it do."""

    cdef const float* w
    cdef const float* bias
    cdef const float* scale
    cdef const float* shift
    cdef const float* mean
    cdef const float* variance
    cdef float* folded_w
    cdef float* folded_bias
    cdef index depth
    cdef float epsilon

    def __init__(self, w, bias, scale, shift, mean, variance, float epsilon, folded_w, folded_bias,
                 index rows, index depth):
        self.w, self.bias = floats(w, rows * depth), floats(bias, rows, True)
        self.scale, self.shift = floats(scale, rows), floats(shift, rows)
        self.mean, self.variance, self.epsilon = floats(mean, rows), floats(variance, rows), epsilon
        self.folded_w, self.folded_bias = floats(folded_w, rows * depth), floats(folded_bias, rows)
        self.items, self.depth, self.grain = rows, depth, blocks(STREAM * LANES, depth)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef index row, i
        cdef float gain
        for row in range(first, last):
            gain = self.scale[row] / math.sqrt(<double>self.variance[row] + self.epsilon)
            self.folded_bias[row] = ((self.bias[row] if self.bias else 0) - self.mean[row]) * gain + self.shift[row]
            for i in range(row * self.depth, (row + 1) * self.depth):
                self.folded_w[i] = self.w[i] * gain


cdef class PairUp(Kernel):
    """Weights as bfloat16, for a product in that format."""

    cdef const float* w
    cdef vec* y
    cdef index size

    def __init__(self, w, y, index size):
        self.size, self.items, self.grain = size, blocks(size, 2 * LANES), STREAM
        self.w, self.y = floats(w, size), vectors(y, self.items)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef vec[2] rest
        cdef index i, whole = self.size // (2 * LANES)
        for i in range(first, min(last, whole)):
            self.y[i] = neighbours_paired(load(self.w + 2 * i * LANES), load(self.w + (2 * i + 1) * LANES))
        if last > whole:
            clear(rest, 2)
            memcpy(rest, self.w + whole * 2 * LANES, self.size % (2 * LANES) * sizeof(float))
            self.y[whole] = neighbours_paired(rest[0], rest[1])
