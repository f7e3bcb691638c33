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

    def __init__(self, x, targets, scale, dx, losses, index samples, index size, weights=None, index classes=1):
        self.items, self.grain = blocks(samples, LANES), blocks(STREAM // 8, size)
        self.x, self.targets = vectors(x, self.items * size), vectors(targets, self.items * size // classes)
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


cdef class MaskLoss(Loss):
    """The mean cross-entropy of a picture's pixels, and `dice` times one minus the mean of its classes' Dice scores.

    `x` is [class][pixel], and a target is a pixel's class number. A pixel with any other number is left out.
    """

    cdef index classes, pixels
    cdef float dice

    def __init__(self, index classes, float dice, **common):
        super().__init__(classes=classes, **common)
        self.classes, self.pixels, self.dice = classes, self.size // classes, dice
        self.scratch = 3 * classes * sizeof(vec) + (2 * classes + 2) * sizeof(Total)

    cdef inline vec softmax(self, const vec* x, vec target, vec* chances, vec* peak) noexcept nogil:
        """Fills in a pixel's `chances`, and returns their divisor. If it is left out, these are 0 and 1."""
        cdef vec total = exponentials(x, self.classes, self.pixels, peak)
        cdef bits counts = greater(splat(self.classes), target)
        cdef index c
        for c in range(self.classes):
            chances[c] = keep(counts, exp(x[c * self.pixels] - peak[0]) / total)
        return choose(counts, total, splat(1))

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef vec* chances = <vec*>scratch
        cdef vec* overlaps = chances + self.classes  # a class's Dice score is its overlap over its total
        cdef vec* totals = overlaps + self.classes
        cdef Total* sums = <Total*>(totals + self.classes)  # of the overlaps, the totals, the entropy and the count
        cdef vec entropy, count, share = splat(self.dice / self.classes), truth, peak, divisors = splat(1)
        cdef const vec* x
        cdef const vec* targets
        cdef index bundle, i, c
        for bundle in range(first, last):
            targets, entropy, count = self.targets + bundle * self.pixels, splat(0), splat(0)
            for c in range(self.classes):
                overlaps[c] = totals[c] = splat(1)  # so that a class that is rightly absent scores 1
            memset(sums, 0, (2 * self.classes + 2) * sizeof(Total))
            for i in range(self.pixels):
                x = self.x + bundle * self.size + i
                divisors *= self.softmax(x, targets[i], chances, &peak)
                if i % 8 == 7 or i == self.pixels - 1:  # logarithms are slow, and 255**8 fits a float
                    entropy, divisors = entropy + log(divisors), splat(1)
                for c in range(self.classes):
                    truth = keep(equal(targets[i], splat(c)), splat(1))
                    entropy += keep(greater(truth, splat(0)), peak - x[c * self.pixels])
                    overlaps[c] += splat(2) * truth * chances[c]
                    totals[c] += truth + chances[c]
                    count += truth
                if i % RUN == RUN - 1 or i == self.pixels - 1:
                    for c in range(2 * self.classes):
                        overlaps[c] = carry(sums + c, overlaps[c])
                    entropy, count = carry(sums + 2 * self.classes, entropy), carry(sums + 2 * self.classes + 1, count)
            for c in range(2 * self.classes):
                overlaps[c] = sums[c].sum
            entropy, count = sums[2 * self.classes].sum, at_least(sums[2 * self.classes + 1].sum, splat(1))
            self.losses[bundle] = entropy / count + splat(self.dice)
            for c in range(self.classes):
                self.losses[bundle] -= share * overlaps[c] / totals[c]
                # The Dice term's slope by a chance is now overlaps[c] - truth * totals[c].
                overlaps[c], totals[c] = share * overlaps[c] / (totals[c] * totals[c]), splat(2) * share / totals[c]
            if self.dx:
                self.slopes(bundle, chances, overlaps, totals, splat(1) / count)

    cdef void slopes(self, index bundle, vec* chances, const vec* level, const vec* drop, vec each) noexcept nogil:
        cdef vec target, mean, slope, peak
        cdef bits live = live_lanes(self.samples, bundle), truth
        cdef index i, c
        for i in range(self.pixels):
            target, mean = self.targets[bundle * self.pixels + i], splat(0)
            self.softmax(self.x + bundle * self.size + i, target, chances, &peak)
            for c in range(self.classes):
                mean += chances[c] * (level[c] - keep(equal(target, splat(c)), drop[c]))
            for c in range(self.classes):
                truth = equal(target, splat(c))
                slope = chances[c] * (level[c] - keep(truth, drop[c]) - mean + each) - keep(truth, each)
                self.dx[bundle * self.size + c * self.pixels + i] = keep(live, slope * splat(self.scale[0]))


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
        cdef Total total
        cdef index bundle, i
        for bundle in range(first, last):
            total, loss = nothing(), splat(0)
            for i in range(bundle * self.size, (bundle + 1) * self.size):
                x, target = self.x[i], self.targets[i]
                if self.term == BINARY_CROSS_ENTROPY:
                    loss += keep(~greater(splat(0), target), softplus(x) - x * target)  # unless it is unknown
                    slope = keep(~greater(splat(0), target), sigmoid(x) - target)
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
                if (i - bundle * self.size) % RUN == RUN - 1:
                    loss = carry(&total, loss)
            self.losses[bundle] = (total.sum + loss) / splat(self.size)
