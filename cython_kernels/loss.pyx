# Losses. An item is one group. Each sample's loss goes to `losses`; `dx`, unless None, receives the
# gradient of `scale[0]` times their sum, which is zero in idle lanes.


cdef class Loss(Kernel):
    cdef const vec* x
    cdef const vec* targets
    cdef const float* scale
    cdef vec* dx
    cdef vec* losses
    cdef index samples, size

    def __init__(self, x, targets, scale, dx, losses, index samples, index size):
        self.x, self.targets, self.scale = vectors(x), vectors(targets), floats(scale)
        self.dx, self.losses, self.samples, self.size = vectors(dx), vectors(losses), samples, size
        self.items, self.grain = blocks(samples, LANES), blocks(STREAM // 8, size)


cdef class CrossEntropy(Loss):
    """Softmax cross-entropy against one class number a sample, with label smoothing and class weights."""

    cdef const float* weights
    cdef float smoothing

    def __init__(self, weights, float smoothing, **common):
        super().__init__(**common)
        self.weights, self.smoothing = floats(weights), smoothing

    cdef inline vec target(self, index group, index c) noexcept nogil:
        cdef vec share = keep(equal(self.targets[group], splat(c)), splat(1 - self.smoothing))
        return (share + splat(self.smoothing / self.size)) * splat(self.weights[c] if self.weights else 1)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef vec peak, total, log_total, loss, mass, slope
        cdef const vec* x
        cdef index group, c
        for group in range(first, last):
            x = self.x + group * self.size
            total = exponentials(x, self.size, 1, &peak)
            log_total, loss, mass = log(total), splat(0), splat(0)
            for c in range(self.size):
                loss += self.target(group, c) * (log_total - (x[c] - peak))
                mass += self.target(group, c)
            self.losses[group] = loss
            if self.dx:
                for c in range(self.size):
                    slope = (exp(x[c] - peak) / total * mass - self.target(group, c)) * splat(self.scale[0])
                    self.dx[group * self.size + c] = keep(live_lanes(self.samples, group), slope)


cdef class ElementLoss(Loss):
    """The mean over a sample's outputs of the squared error or, if `binary`, of the cross-entropy of logits."""

    cdef bint binary

    def __init__(self, bint binary, **common):
        super().__init__(**common)
        self.binary = binary

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef vec x, target, loss, slope
        cdef index group, i
        for group in range(first, last):
            loss = splat(0)
            for i in range(group * self.size, (group + 1) * self.size):
                x, target = self.x[i], self.targets[i]
                if self.binary:
                    loss += softplus(x) - x * target
                    slope = sigmoid(x) - target
                else:
                    loss += (x - target) * (x - target)
                    slope = splat(2) * (x - target)
                if self.dx:
                    self.dx[i] = keep(live_lanes(self.samples, group), slope * splat(self.scale[0] / self.size))
            self.losses[group] = loss / splat(self.size)
