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


cdef class RMSprop(Update):
    """`velocity` is None without momentum."""

    cdef vec* squares
    cdef vec* velocity
    cdef double alpha, epsilon, momentum, decay

    def __init__(self, squares, velocity, double alpha, double epsilon, double momentum, double decay, **common):
        super().__init__(**common)
        self.squares, self.velocity = vectors(squares, self.items), vectors(velocity, self.items, not momentum)
        self.alpha, self.epsilon, self.momentum, self.decay = alpha, epsilon, momentum, decay

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef vec rate = splat(self.factor * self.pace.rate), scale = splat(self.pace.gradient_scale)
        cdef vec fresh = splat(1 - self.alpha), epsilon = splat(self.epsilon)
        cdef vec momentum = splat(self.momentum), decay = splat(self.decay), slope
        cdef index i
        for i in range(first, last):
            slope = self.g[i] * scale + self.w[i] * decay
            self.squares[i] += fresh * (slope * slope - self.squares[i])
            slope = slope / (root(self.squares[i]) + epsilon)
            if self.velocity:
                self.velocity[i] = self.velocity[i] * momentum + slope
                slope = self.velocity[i]
            self.w[i] -= rate * slope


cdef class Adadelta(Update):
    """`squares` is the running average of the squared gradients, and `moves` that of the squared updates."""

    cdef vec* squares
    cdef vec* moves
    cdef double rho, epsilon, decay

    def __init__(self, squares, moves, double rho, double epsilon, double decay, **common):
        super().__init__(**common)
        self.squares, self.moves = vectors(squares, self.items), vectors(moves, self.items)
        self.rho, self.epsilon, self.decay = rho, epsilon, decay

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef vec rate = splat(self.factor * self.pace.rate), scale = splat(self.pace.gradient_scale)
        cdef vec fresh = splat(1 - self.rho), epsilon = splat(self.epsilon), decay = splat(self.decay), slope, move
        cdef index i
        for i in range(first, last):
            slope = self.g[i] * scale + self.w[i] * decay
            self.squares[i] += fresh * (slope * slope - self.squares[i])
            move = slope * root((self.moves[i] + epsilon) / (self.squares[i] + epsilon))
            self.moves[i] += fresh * (move * move - self.moves[i])
            self.w[i] -= rate * move


cdef class RunningAverage(Update):
    """Move `w` towards `g`, by the share `factor * pace.rate` of the way."""

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef vec share = splat(self.factor * self.pace.rate)
        cdef bint replaces = self.factor * self.pace.rate == 1  # so that no rounding leaves a trace of the old value
        cdef index i
        for i in range(first, last):
            self.w[i] = self.g[i] if replaces else self.w[i] + share * (self.g[i] - self.w[i])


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
