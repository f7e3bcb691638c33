# Reductions over the samples of a batch. The result is written to every sample. An item is one element.


cdef class AcrossBatch(Kernel):
    cdef const vec* x
    cdef vec* y
    cdef index samples, bundles

    def __init__(self, x, y, index samples, index size):
        self.samples, self.bundles, self.items = samples, blocks(samples, LANES), size
        self.x, self.y = vectors(x, self.bundles * size), vectors(y, self.bundles * size)
        self.grain = blocks(STREAM, self.bundles)

    cdef inline float total(self, const vec* values, index element) noexcept nogil:
        cdef vec sums = splat(0)
        cdef index bundle
        for bundle in range(self.bundles):
            sums += keep(live_lanes(self.samples, bundle), values[bundle * self.items + element])
        return lane_sum(sums)


cdef class BatchSum(AcrossBatch):
    """y = scale * the sum of x. The backward pass is this again, on dy, but leaves the idle lanes at zero."""

    cdef float scale
    cdef bint is_backward

    def __init__(self, float scale, bint is_backward=False, **common):
        super().__init__(**common)
        self.scale, self.is_backward = scale, is_backward

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef vec result
        cdef index element, bundle
        for element in range(first, last):
            result = splat(self.scale * self.total(self.x, element))
            for bundle in range(self.bundles):
                if self.is_backward:
                    result = keep(live_lanes(self.samples, bundle), result)
                self.y[bundle * self.items + element] = result


cdef class BatchMax(AcrossBatch):
    """y = the largest x. Given `dy`, y is the gradient instead, all of which goes to the first sample that has it."""

    cdef const vec* dy

    def __init__(self, dy=None, **common):
        super().__init__(**common)
        self.dy = vectors(dy, self.bundles * self.items, True)

    cdef inline index place(self, index sample, index element) noexcept nogil:
        return (sample // LANES * self.items + element) * LANES + sample % LANES

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef const float* x = <const float*>self.x
        cdef index element, bundle, sample, place, winner
        for element in range(first, last):
            winner = self.place(0, element)
            for sample in range(1, self.samples):
                place = self.place(sample, element)
                if x[place] > x[winner] or x[place] != x[place]:
                    winner = place
            for bundle in range(self.bundles):
                self.y[bundle * self.items + element] = splat(0 if self.dy else x[winner])
            if self.dy:
                (<float*>self.y)[winner] = self.total(self.dy, element)
