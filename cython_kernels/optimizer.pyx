# Updates, each one pass over a stretch of the flat buffers. Stretches are whole 64-byte lines.


cdef class Update(Kernel):
    cdef vec* w
    cdef const vec* g
    cdef Pace pace
    cdef double factor  # on the rate, for this stretch

    def __init__(self, w, g, Pace pace not None, double factor=1):
        self.factor = factor
        self.items, self.grain = len(w) // LANES, STREAM // 2
        self.w, self.g, self.pace = vectors(w, self.items), vectors(g, self.items), pace


cdef class Adam(Update):
    """`decay` is added to the gradient or, if `decoupled`, shrinks the weights as in AdamW."""

    cdef vec* m
    cdef vec* v
    cdef double beta1, beta2, epsilon, decay
    cdef bint decoupled

    def __init__(self, m, v, double beta1, double beta2, double epsilon, double decay, bint decoupled, **common):
        super().__init__(**common)
        self.m, self.v, self.beta1, self.beta2 = vectors(m, self.items), vectors(v, self.items), beta1, beta2
        self.epsilon, self.decay, self.decoupled = epsilon, decay, decoupled

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef double unbias = math.sqrt(1 - math.pow(self.beta2, self.pace.step))
        cdef vec rate = splat(self.factor * self.pace.rate * unbias / (1 - math.pow(self.beta1, self.pace.step)))
        cdef vec epsilon = splat(self.epsilon * unbias), scale = splat(self.pace.gradient_scale)
        cdef vec shrink = splat(1 - self.factor * self.pace.rate * self.decay if self.decoupled else 1)
        cdef vec pull = splat(0 if self.decoupled else self.decay)
        cdef vec new1 = splat(1 - self.beta1), new2 = splat(1 - self.beta2), slope
        cdef const vec* g = self.g
        cdef vec* w = self.w
        cdef vec* m = self.m
        cdef vec* v = self.v
        cdef index i
        for i in range(first, last):
            slope = g[i] * scale + w[i] * pull
            m[i] += new1 * (slope - m[i])
            v[i] += new2 * (slope * slope - v[i])
            w[i] = w[i] * shrink - rate * m[i] / (root(v[i]) + epsilon)


cdef class SGD(Update):
    """`velocity` is None without momentum."""

    cdef vec* velocity
    cdef float momentum, decay
    cdef bint nesterov

    def __init__(self, velocity, float momentum, float decay, bint nesterov, **common):
        super().__init__(**common)
        self.velocity = vectors(velocity, self.items, not momentum)
        self.momentum, self.decay, self.nesterov = momentum, decay, nesterov

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef vec rate = splat(self.factor * self.pace.rate), scale = splat(self.pace.gradient_scale)
        cdef vec momentum = splat(self.momentum), decay = splat(self.decay), slope
        cdef index i
        for i in range(first, last):
            slope = self.g[i] * scale + self.w[i] * decay
            if self.velocity:
                self.velocity[i] = self.velocity[i] * momentum + slope
                slope = slope + self.velocity[i] * momentum if self.nesterov else self.velocity[i]
            self.w[i] -= rate * slope


cdef class RunningAverage(Update):
    """Move running statistics `w` towards the batch's, `g`."""

    cdef float momentum

    def __init__(self, float momentum, w, g):
        super().__init__(w, g, Pace())
        self.momentum = momentum

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef index i
        for i in range(first, last):
            self.w[i] += splat(self.momentum) * (self.g[i] - self.w[i])


cdef class SumSquares(Kernel):
    """sums[i] = the sum of squares of the ith of `len(sums)` equal parts of `g`."""

    cdef const vec* g
    cdef float* sums
    cdef index count

    def __init__(self, g, sums):
        self.count, self.items = len(g) // LANES, len(sums)
        self.g, self.sums = vectors(g, self.count), floats(sums, self.items)
        self.grain = blocks(4 * STREAM * self.items, self.count)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef vec total, other
        cdef index part, i
        for part in range(first, last):
            total = other = splat(0)
            for i in range(self.count * part // self.items, self.count * (part + 1) // self.items):
                total, other = other, total + self.g[i] * self.g[i]
            self.sums[part] = lane_sum(total + other)
