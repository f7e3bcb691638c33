# Losses. An item is one bundle, except with masks. Each sample's loss goes to `losses`; `dx`, unless None, receives the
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


cdef class MaskPass(Loss):
    """The mean cross-entropy of an image's pixels, and `dice` times one minus the mean of its classes' Dice scores.

    `x` is [class][pixel], and a target is a pixel's class number. A pixel with any other number is left out.
    An item is one of the `runs` that a bundle's pixels are cut into. An image's sums are each class's overlap with
    the truth, each class's total, the entropy, and the count of pixels.
    """

    cdef vec* sums
    cdef index classes, pixels, runs, terms

    def __init__(self, sums, index classes, index runs, index each, **common):
        super().__init__(classes=classes, **common)
        self.classes, self.pixels, self.runs, self.terms = classes, self.size // classes, runs, 2 * classes + 2
        self.sums = vectors(sums, self.items * self.terms * each)
        self.items, self.grain, self.scratch = self.items * runs, 1, (classes + self.terms) * sizeof(vec)

    cdef inline vec softmax(self, const vec* x, vec target, vec* chances, vec* peak) noexcept nogil:
        """Fills in a pixel's `chances`, and returns their divisor. If it is left out, these are 0 and 1."""
        cdef vec total = exponentials(x, self.classes, self.pixels, peak)
        cdef bits counts = greater(splat(self.classes), target)
        cdef index c
        for c in range(self.classes):
            chances[c] = keep(counts, exp(x[c * self.pixels] - peak[0]) / total)
        return choose(counts, total, splat(1))

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef index item, run
        for item in range(first, last):
            run = item % self.runs
            self.piece(
                item // self.runs, run, self.pixels * run // self.runs, self.pixels * (run + 1) // self.runs,
                <vec*>scratch, <vec*>scratch + self.classes,
            )

    cdef void piece(self, index bundle, index run, index start, index end, vec* chances, vec* own) noexcept nogil:
        pass


cdef class MaskSums(MaskPass):
    """Writes `sums` as [bundle][sum][run]."""

    def __init__(self, **common):
        super().__init__(each=common["runs"], **common)

    cdef void piece(self, index bundle, index run, index start, index end, vec* chances, vec* own) noexcept nogil:
        cdef vec target, truth, peak, divisors = splat(1), entropy = splat(0), count = splat(0)
        cdef const vec* x = self.x + bundle * self.size
        cdef index i, c
        clear(own, self.terms)
        for i in range(start, end):
            target = self.targets[bundle * self.pixels + i]
            divisors *= self.softmax(x + i, target, chances, &peak)
            if i % 8 == 7 or i == end - 1:  # logarithms are slow, and 255**8 fits a float
                entropy, divisors = entropy + log(divisors), splat(1)
            for c in range(self.classes):
                truth = keep(equal(target, splat(c)), splat(1))
                entropy += keep(greater(truth, splat(0)), peak - x[c * self.pixels + i])
                own[c] += splat(2) * truth * chances[c]
                own[self.classes + c] += truth + chances[c]
                count += truth
        own[self.terms - 2], own[self.terms - 1] = entropy, count
        for i in range(self.terms):
            self.sums[(bundle * self.terms + i) * self.runs + run] = own[i]


cdef class MaskLoss(MaskPass):
    """Reads `sums` as [bundle][sum]."""

    cdef float dice

    def __init__(self, float dice, **common):
        super().__init__(each=1, **common)
        self.dice = dice

    cdef void piece(self, index bundle, index run, index start, index end, vec* chances, vec* own) noexcept nogil:
        cdef const vec* sums = self.sums + bundle * self.terms
        cdef vec* level = own  # the Dice term's slope by a chance is level - truth * drop
        cdef vec* drop = own + self.classes
        cdef vec each = splat(1) / at_least(sums[self.terms - 1], splat(1)), share = splat(self.dice / self.classes)
        cdef vec target, mean, slope, peak, score, total, loss = sums[self.terms - 2] * each + splat(self.dice)
        cdef bits live = live_lanes(self.samples, bundle), truth
        cdef index i, c
        for c in range(self.classes):
            total = sums[self.classes + c] + splat(1)  # so that a class that is rightly absent scores 1
            score = share * (sums[c] + splat(1)) / total
            loss, level[c], drop[c] = loss - score, score / total, splat(2) * share / total
        if run == 0:
            self.losses[bundle] = loss
        if not self.dx:
            return
        for i in range(start, end):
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
