# Kernels that rescale by a statistic along one axis of each sample.


cdef class AlongAxis(Kernel):
    """An item is one line of `length` vectors, `step` apart. Given `dy` and `dx`, it runs backward.

    A subclass has a `forward` and a `backward` for one line, or else a `run` of its own.
    """

    cdef vec* x
    cdef vec* y
    cdef vec* dy
    cdef vec* dx
    cdef index length, step

    def __init__(self, x, y, index lines, index length, index step, dy=None, dx=None):
        self.x, self.y = vectors(x, lines * length), vectors(y, lines * length)
        self.dy, self.dx = vectors(dy, lines * length, dx is None), vectors(dx, lines * length, True)
        self.items, self.length, self.step, self.grain = lines, length, step, blocks(STREAM // 4, length)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef index line, start
        for line in range(first, last):
            start = line // self.step * self.length * self.step + line % self.step
            if self.dx:
                self.backward(self.x + start, self.y + start, self.dy + start, self.dx + start, <vec*>scratch)
            else:
                self.forward(self.x + start, self.y + start)

    cdef void forward(self, const vec* x, vec* y) noexcept nogil:
        pass

    cdef void backward(self, const vec* x, const vec* y, const vec* dy, vec* dx, vec* scratch) noexcept nogil:
        pass

    cdef vec dot(self, const vec* a, const vec* b) noexcept nogil:
        """The sum of a, times b if given. A line may be a whole image."""
        cdef vec part = splat(0)
        cdef Total total = nothing()
        cdef index run, i
        for run in range(blocks(self.length, RUN)):
            for i in range(run * RUN, min(run * RUN + RUN, self.length)):
                part += a[i * self.step] * (b[i * self.step] if b else splat(1))
            part = carry(&total, part)
        return total.sum


cdef vec exponentials(const vec* x, index length, index step, vec* peak) noexcept nogil:
    """The sum of exp(x - peak), with `peak` set to the largest x."""
    cdef vec part = splat(0)
    cdef Total total = nothing()
    cdef index i
    peak[0] = x[0]
    for i in range(length):
        peak[0] = at_least(peak[0], x[i * step])
    for i in range(length):
        part += exp(x[i * step] - peak[0])
        if i % RUN == RUN - 1:
            part = carry(&total, part)
    return total.sum + part


cdef class Softmax(AlongAxis):
    cdef void forward(self, const vec* x, vec* y) noexcept nogil:
        cdef vec peak, total = exponentials(x, self.length, self.step, &peak)
        cdef index i
        for i in range(self.length):
            y[i * self.step] = exp(x[i * self.step] - peak) / total

    cdef void backward(self, const vec* x, const vec* y, const vec* dy, vec* dx, vec* scratch) noexcept nogil:
        cdef vec mean = self.dot(y, dy)
        cdef index i
        for i in range(self.length):
            dx[i * self.step] = y[i * self.step] * (dy[i * self.step] - mean)


cdef class LogSoftmax(AlongAxis):
    cdef void forward(self, const vec* x, vec* y) noexcept nogil:
        cdef vec peak, log_total = log(exponentials(x, self.length, self.step, &peak))
        cdef index i
        for i in range(self.length):
            y[i * self.step] = x[i * self.step] - peak - log_total

    cdef void backward(self, const vec* x, const vec* y, const vec* dy, vec* dx, vec* scratch) noexcept nogil:
        cdef vec total = self.dot(dy, NULL)
        cdef index i
        for i in range(self.length):
            dx[i * self.step] = dy[i * self.step] - exp(y[i * self.step]) * total


cdef class L2Normalize(AlongAxis):
    """x / max(|x|, epsilon)"""

    cdef float epsilon

    def __init__(self, float epsilon, **common):
        super().__init__(**common)
        self.epsilon = epsilon

    cdef void forward(self, const vec* x, vec* y) noexcept nogil:
        cdef vec norm = at_least(root(self.dot(x, x)), splat(self.epsilon))
        cdef index i
        for i in range(self.length):
            y[i * self.step] = x[i * self.step] / norm

    cdef void backward(self, const vec* x, const vec* y, const vec* dy, vec* dx, vec* scratch) noexcept nogil:
        cdef vec norm = root(self.dot(x, x)), along = keep(greater(norm, splat(self.epsilon)), self.dot(y, dy))
        cdef index i
        for i in range(self.length):
            dx[i * self.step] = (dy[i * self.step] - y[i * self.step] * along) / at_least(norm, splat(self.epsilon))


cdef enum:
    ABREAST = 16  # lines, since one alone would take a single vector from each page

cdef vec[ABREAST] ORIGINS  # zeros


cdef class Standardize(AlongAxis):
    """(x - mean) / sqrt(variance + epsilon)"""

    cdef float epsilon

    def __init__(self, float epsilon, **common):
        super().__init__(**common)
        self.epsilon = epsilon
        self.grain = max(self.grain, min(self.step // ABREAST, <index>ABREAST))

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef index start, count
        while first < last:
            start = first // self.step * self.length * self.step + first % self.step
            count = take(min(last - first, self.step - first % self.step), ABREAST)
            self.lines(start, count)
            first += count

    cdef void averages(self, const vec* a, const vec* b, const vec* centres, index count, vec* found) noexcept nogil:
        """For each line: the mean of a - centre, times b - centre if given."""
        cdef Total[ABREAST] totals
        cdef index run, i, j, step = self.step
        for j in range(count):
            totals[j], found[j] = nothing(), splat(0)
        for run in range(blocks(self.length, RUN)):
            for i in range(run * RUN, min(run * RUN + RUN, self.length)):
                for j in range(count):
                    prefetch(a + (i + 4) * step + j)
                    found[j] += (a[i * step + j] - centres[j]) * (b[i * step + j] - centres[j] if b else splat(1))
            for j in range(count):
                found[j] = carry(totals + j, found[j])
        for j in range(count):
            found[j] = totals[j].sum / splat(self.length)

    cdef void lines(self, index start, index count) noexcept nogil:
        cdef vec[ABREAST] means, gains, levels, tilts
        cdef const vec* x = self.x + start
        cdef vec* target = (self.dx if self.dx else self.y) + start
        cdef index i, j, place, step = self.step
        self.averages(x, NULL, x, count, means)
        for j in range(count):
            means[j] += x[j]
        self.averages(x, x, means, count, gains)
        for j in range(count):
            gains[j] = splat(1) / root(gains[j] + splat(self.epsilon))
        if self.dx:
            self.averages(self.dy + start, NULL, ORIGINS, count, levels)
            self.averages(self.y + start, self.dy + start, ORIGINS, count, tilts)
        for i in range(self.length):
            for j in range(count):
                place = i * step + j
                prefetch(target + place + 4 * step)
                if self.dx:
                    target[place] = (self.dy[start + place] - levels[j] - self.y[start + place] * tilts[j]) * gains[j]
                else:
                    target[place] = (x[place] - means[j]) * gains[j]


cdef class LocalResponseNorm(AlongAxis):
    """x / (bias + alpha * the mean of x**2 over `size` neighbouring channels) ** beta"""

    cdef index before, after
    cdef float gain, beta, bias

    def __init__(self, index size, float alpha, float beta, float bias, **common):
        super().__init__(**common)
        self.before, self.after, self.gain, self.beta, self.bias = (size - 1) // 2, size // 2, alpha / size, beta, bias
        self.scratch = self.length * sizeof(vec)

    cdef inline vec energy(self, const vec* x, index channel) noexcept nogil:
        cdef vec total = splat(0)
        cdef index i
        for i in range(max(0, channel - self.before), min(self.length, channel + self.after + 1)):
            total += x[i * self.step] * x[i * self.step]
        return splat(self.bias) + splat(self.gain) * total

    cdef inline vec damping(self, vec energy) noexcept nogil:
        if self.beta == 0.75:  # nearly every network's, and far faster as roots
            return splat(1) / root(energy * root(energy))
        return power(energy, splat(-self.beta))

    cdef void forward(self, const vec* x, vec* y) noexcept nogil:
        cdef index i
        for i in range(self.length):
            y[i * self.step] = x[i * self.step] * self.damping(self.energy(x, i))

    cdef void backward(self, const vec* x, const vec* y, const vec* dy, vec* dx, vec* scratch) noexcept nogil:
        cdef vec energy, total
        cdef index i, j
        for i in range(self.length):
            energy = self.energy(x, i)
            scratch[i] = dy[i * self.step] * y[i * self.step] / energy
            dx[i * self.step] = dy[i * self.step] * self.damping(energy)
        for i in range(self.length):
            total = splat(0)
            for j in range(max(0, i - self.after), min(self.length, i + self.before + 1)):
                total += scratch[j]
            dx[i * self.step] -= splat(2 * self.gain * self.beta) * x[i * self.step] * total
