# Losses. An item is one bundle. Each sample's loss goes to `losses`; `dx`, unless None, receives the
# gradient of `scale[0]` times their sum, which is zero in idle lanes.


cdef class Loss(Kernel):
    cdef const vec* x
    cdef const vec* targets
    cdef const float* scale
    cdef const float* weights  # one for each output, or NULL
    cdef vec* dx
    cdef vec* losses
    cdef index samples, size

    def __init__(self, x, targets, scale, dx, losses, index samples, index size, weights=None):
        self.items, self.grain = blocks(samples, LANES), blocks(STREAM // 8, size)
        self.x, self.targets = vectors(x, self.items * size), vectors(targets, self.items * size)
        self.dx, self.losses = vectors(dx, self.items * size, True), vectors(losses, self.items)
        self.scale, self.weights, self.samples, self.size = floats(scale, 1), floats(weights, size, True), samples, size


cdef class CrossEntropy(Loss):
    """Softmax cross-entropy against a probability for each class, with label smoothing.

    A weight applies to its class's term in every sample or, `by_sample`, to the whole loss of its class's samples.
    """

    cdef float smoothing
    cdef bint by_sample

    def __init__(self, float smoothing, bint by_sample, **common):
        super().__init__(**common)
        self.smoothing, self.by_sample = smoothing, by_sample and common["weights"] is not None

    cdef inline vec target(self, const vec* given, index c, vec sample_weight) noexcept nogil:
        cdef vec share = given[c] * splat(1 - self.smoothing) + splat(self.smoothing / self.size)
        return share * (sample_weight if self.by_sample else splat(self.weights[c] if self.weights else 1))

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef vec peak, total, log_total, loss, mass, slope, weight
        cdef const vec* x
        cdef const vec* given
        cdef index bundle, c
        for bundle in range(first, last):
            x, given = self.x + bundle * self.size, self.targets + bundle * self.size
            total = exponentials(x, self.size, 1, &peak)
            log_total, loss, mass, weight = log(total), splat(0), splat(0), splat(0)
            if self.by_sample:
                for c in range(self.size):
                    weight += given[c] * splat(self.weights[c])
            for c in range(self.size):
                loss += self.target(given, c, weight) * (log_total - (x[c] - peak))
                mass += self.target(given, c, weight)
            self.losses[bundle] = loss
            if self.dx:
                for c in range(self.size):
                    slope = (exp(x[c] - peak) / total * mass - self.target(given, c, weight)) * splat(self.scale[0])
                    self.dx[bundle * self.size + c] = keep(live_lanes(self.samples, bundle), slope)


cdef enum Term:
    SQUARED_ERROR, BINARY_CROSS_ENTROPY, ITSELF

TERMS = dict(SquaredError=SQUARED_ERROR, BinaryCrossEntropy=BINARY_CROSS_ENTROPY, Itself=ITSELF)


cdef class ElementLoss(Loss):
    """The mean of a `term` over a sample's outputs. A weight multiplies an error before it is squared."""

    cdef Term term

    def __init__(self, str term, **common):
        super().__init__(**common)
        self.term = TERMS[term]

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef vec x, target, loss, slope, weight, error
        cdef index bundle, i
        for bundle in range(first, last):
            loss = splat(0)
            for i in range(bundle * self.size, (bundle + 1) * self.size):
                x, target = self.x[i], self.targets[i]
                if self.term == BINARY_CROSS_ENTROPY:
                    loss += softplus(x) - x * target
                    slope = sigmoid(x) - target
                elif self.term == SQUARED_ERROR:
                    weight = splat(self.weights[i - bundle * self.size] if self.weights else 1)
                    error = (x - target) * weight
                    loss += error * error
                    slope = splat(2) * error * weight
                else:
                    loss += x
                    slope = splat(1)
                if self.dx:
                    self.dx[i] = keep(live_lanes(self.samples, bundle), slope * splat(self.scale[0] / self.size))
            self.losses[bundle] = loss / splat(self.size)
