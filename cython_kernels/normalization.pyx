# Kernels that rescale by a statistic: over the batch, or along one axis of each sample.


cdef class BatchNormBase(Kernel):
    """An item is one channel of the whole batch, so its second pass finds it in the cache."""

    cdef const vec* x
    cdef const float* scale
    cdef const float* shift
    cdef float* moments  # [channel][mean, 1 / standard deviation], for the backward pass
    cdef index samples, groups, size
    cdef bint relu, on_batch

    def __init__(self, x, scale, shift, moments, index samples, index channels, index size, bint relu, bint on_batch):
        self.x, self.scale, self.shift, self.moments = vectors(x), floats(scale), floats(shift), floats(moments)
        self.samples, self.groups, self.size = samples, blocks(samples, LANES), size
        self.relu, self.on_batch = relu, on_batch
        self.items, self.grain = channels, blocks(STREAM, self.groups * size)

    cdef inline index start(self, index group, index channel) noexcept nogil:
        return (group * self.items + channel) * self.size


cdef class BatchNorm(BatchNormBase):
    """With `on_batch`, `mean` and `variance` receive the batch's (the unbiased one); else they are used."""

    cdef vec* y
    cdef float* mean
    cdef float* variance
    cdef float epsilon

    def __init__(self, y, mean, variance, float epsilon, **common):
        super().__init__(**common)
        self.y, self.mean, self.variance, self.epsilon = vectors(y), floats(mean), floats(variance), epsilon

    cdef double measure(self, index channel) noexcept nogil:
        """Store the channel's statistics, and return its biased variance."""
        # Sums run about a typical value, so that a large mean cannot swamp the variance.
        cdef double count = <double>self.samples * self.size, total = 0, squares = 0
        cdef float origin = lane_sum(self.x[self.start(0, channel) + self.size // 2]) / LANES
        cdef vec d, sum_a, sum_b, square_a, square_b
        cdef const vec* x
        cdef index group, i
        for group in range(self.groups):
            x = self.x + self.start(group, channel)
            sum_a = sum_b = square_a = square_b = splat(0)
            for i in range(self.size):
                prefetch(self.y + self.start(group, channel) + i)
                d = x[i] - splat(origin)
                sum_a, sum_b = sum_b, sum_a + d  # two sums hide the latency of one
                square_a, square_b = square_b, square_a + d * d
            total += lane_sum(keep(live_lanes(self.samples, group), sum_a + sum_b))
            squares += lane_sum(keep(live_lanes(self.samples, group), square_a + square_b))
        squares -= total * total / count
        if squares < 0:
            squares = 0
        self.mean[channel], self.variance[channel] = origin + total / count, squares / (count - 1)
        return squares / count

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef vec mean, gain, shift, floor = floor_of(self.relu)
        cdef const vec* x = self.x
        cdef vec* y = self.y
        cdef index channel, group, i
        cdef float inverse
        for channel in range(first, last):
            inverse = 1 / math.sqrt((self.measure(channel) if self.on_batch else self.variance[channel]) + self.epsilon)
            self.moments[2 * channel], self.moments[2 * channel + 1] = self.mean[channel], inverse
            mean, shift = splat(self.mean[channel]), splat(self.shift[channel])
            gain = splat(inverse * self.scale[channel])
            for group in range(self.groups):
                for i in range(self.start(group, channel), self.start(group, channel + 1)):
                    prefetch(x + i + self.size)
                    y[i] = at_least((x[i] - mean) * gain + shift, floor)


cdef class BatchNormBackward(BatchNormBase):
    """dx, dscale and dshift; any may be None. A fused ReLU's mask is worked out again from `x`."""

    cdef const vec* dy
    cdef vec* dx
    cdef float* dscale
    cdef float* dshift

    def __init__(self, dy, dx, dscale, dshift, **common):
        super().__init__(**common)
        self.dy, self.dx, self.dscale, self.dshift = vectors(dy), vectors(dx), floats(dscale), floats(dshift)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef vec mean, gain, shift, d, slope, sum_a, sum_b, dot_a, dot_b, level, tilt, floor = floor_of(self.relu)
        cdef const vec* x = self.x
        cdef const vec* dy = self.dy
        cdef vec* dx = self.dx
        cdef float inverse, total, dot, share = 1 / (<double>self.samples * self.size) if self.on_batch else 0
        cdef index channel, group, i
        cdef bits live
        for channel in range(first, last):
            mean, inverse = splat(self.moments[2 * channel]), self.moments[2 * channel + 1]
            gain, shift = splat(inverse * self.scale[channel]), splat(self.shift[channel])
            sum_a = sum_b = dot_a = dot_b = splat(0)
            for group in range(self.groups):
                for i in range(self.start(group, channel), self.start(group, channel + 1)):
                    d = x[i] - mean
                    slope = keep(greater(d * gain + shift, floor), dy[i])
                    sum_a, sum_b = sum_b, sum_a + slope
                    dot_a, dot_b = dot_b, dot_a + slope * d
            total, dot = lane_sum(sum_a + sum_b), lane_sum(dot_a + dot_b) * inverse
            if self.dshift:
                self.dshift[channel] = total
            if self.dscale:
                self.dscale[channel] = dot
            if not dx:
                continue
            level, tilt = splat(total * share), splat(dot * inverse * share)
            for group in range(self.groups):
                live = live_lanes(self.samples, group)
                for i in range(self.start(group, channel), self.start(group, channel + 1)):
                    d = x[i] - mean
                    slope = keep(greater(d * gain + shift, floor), dy[i])
                    prefetch(x + i + self.size)
                    prefetch(dy + i + self.size)
                    dx[i] = keep(live, (slope - level - d * tilt) * gain)


cdef class AlongAxis(Kernel):
    """An item is one line of `length` vectors, `step` apart. Given `dy` and `dx`, it runs backward."""

    cdef vec* x
    cdef vec* y
    cdef vec* dy
    cdef vec* dx
    cdef index length, step

    def __init__(self, x, y, index lines, index length, index step, dy=None, dx=None):
        self.x, self.y, self.dy, self.dx = vectors(x), vectors(y), vectors(dy), vectors(dx)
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
        cdef vec total = splat(0)
        cdef index i
        for i in range(self.length):
            total += a[i * self.step] * b[i * self.step]
        return total


cdef vec exponentials(const vec* x, index length, index step, vec* peak) noexcept nogil:
    """The sum of exp(x - peak), with `peak` set to the largest x."""
    cdef vec total = splat(0)
    cdef index i
    peak[0] = x[0]
    for i in range(length):
        peak[0] = at_least(peak[0], x[i * step])
    for i in range(length):
        total += exp(x[i * step] - peak[0])
    return total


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
        cdef vec total = splat(0)
        cdef index i
        for i in range(self.length):
            total += dy[i * self.step]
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
