# BatchNorm. Each pass takes three steps: two sums over every plane, a few numbers for every channel,
# and every plane again. Planes go in the order of their bundles, as in the convolutions on either
# side, so a bundle stays with one core. On tensors that outgrow the cache, a Chain runs the steps by channel.

cdef enum:
    AHEAD = 512 // LANES  # vectors between the one in hand and the one asked for

cdef struct Channel:
    float mean, inverse  # 1 / the standard deviation
    float gain, shift    # y = (x - mean) * gain + shift
    float level, tilt    # dx = (dy - level - (x - mean) * tilt) * gain

cdef struct Sums:
    float first, second
    float origin  # of x: sums run about a typical value, so that a large mean cannot swamp the variance

channel_floats, sums_floats = sizeof(Channel) // sizeof(float), sizeof(Sums) // sizeof(float)


cdef class BatchNormStep(Kernel):
    """An item is a plane, or else a channel. `state` holds a Channel for each, and `sums` Sums for each plane."""

    cdef const vec* x
    cdef Channel* state
    cdef Sums* sums
    cdef index samples, bundles, channels, size
    cdef Epilogue last

    def __init__(self, x, state, index samples, index channels, index size, sums=None,
                 residual=None, function=None):
        self.samples, self.bundles, self.channels = samples, blocks(samples, LANES), channels
        self.size, self.last = size, epilogue(residual, function, self.bundles * channels * size)
        self.items, self.grain = self.bundles * channels, blocks(STREAM, size + 4)
        self.x, self.state = self.planes(x), <Channel*>floats(state, channels * channel_floats)
        self.sums = <Sums*>floats(sums, self.items * sums_floats, True)

    cdef vec* planes(self, buffer) except? NULL:
        return vectors(buffer, self.bundles * self.channels * self.size)


cdef class BatchNormSums(BatchNormStep):
    """The sums of x - origin and of its square."""

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef vec d, sum_a, sum_b, square_a, square_b
        cdef const vec* x = self.x
        cdef index plane, run, start, i
        cdef Total total, squares
        cdef float origin
        cdef bits live
        for plane in range(first, last):
            origin = lane_sum(x[plane * self.size + self.size // 2]) / LANES
            live = live_lanes(self.samples, plane // self.channels)
            sum_a = sum_b = square_a = square_b = splat(0)
            total = squares = nothing()
            for run in range(blocks(self.size, RUN)):
                start = plane * self.size + run * RUN
                for i in range(start, min(start + RUN, (plane + 1) * self.size)):
                    prefetch(x + i + AHEAD)
                    d = x[i] - splat(origin)
                    sum_a, sum_b = sum_b, sum_a + d  # two sums hide the latency of one
                    square_a, square_b = square_b, square_a + d * d
                sum_a = sum_b = carry(&total, sum_a + sum_b)
                square_a = square_b = carry(&squares, square_a + square_b)
            self.sums[plane] = Sums(lane_sum(keep(live, total.sum)), lane_sum(keep(live, squares.sum)), origin)


cdef class BatchNormChannels(BatchNormStep):
    """Given `sums`, `mean` and `variance` receive the batch's (the unbiased one); else they are used."""

    cdef const float* scale
    cdef const float* shift
    cdef float* mean
    cdef float* variance
    cdef float epsilon

    def __init__(self, scale, shift, mean, variance, float epsilon, **common):
        super().__init__(**common)
        self.scale, self.shift = floats(scale, self.channels), floats(shift, self.channels)
        self.mean, self.variance = floats(mean, self.channels), floats(variance, self.channels)
        self.epsilon, self.items, self.grain = epsilon, self.channels, 128

    cdef double measure(self, index channel) noexcept nogil:
        """Store the channel's statistics, and return its biased variance."""
        cdef double gap, terms, total = 0, squares = 0, count = <double>self.samples * self.size
        cdef index bundle
        cdef Sums s
        for bundle in range(self.bundles):  # each bundle's sums move to the first bundle's origin
            s = self.sums[bundle * self.channels + channel]
            gap = <double>s.origin - self.sums[channel].origin
            terms = min(<index>LANES, self.samples - bundle * LANES) * self.size
            total += s.first + terms * gap
            squares += s.second + 2 * gap * s.first + terms * gap * gap
        squares -= total * total / count
        if squares < 0:
            squares = 0
        self.mean[channel], self.variance[channel] = self.sums[channel].origin + total / count, squares / (count - 1)
        return squares / count

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef double variance
        cdef float inverse
        cdef index c
        for c in range(first, last):
            variance = self.measure(c) if self.sums else self.variance[c]
            inverse = 1 / math.sqrt(variance + self.epsilon)
            self.state[c] = Channel(self.mean[c], inverse, inverse * self.scale[c], self.shift[c], 0, 0)


cdef class BatchNorm(BatchNormStep):
    cdef vec* y

    def __init__(self, y, **common):
        super().__init__(**common)
        self.y = self.planes(y)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        if self.last.function == CLIP:
            self.apply(first, last, CLIP)
        elif self.last.function == SILU:
            self.apply(first, last, SILU)
        elif self.last.function == HARD_SWISH:
            self.apply(first, last, HARD_SWISH)
        else:
            self.apply(first, last, self.last.function)

    cdef inline void apply(self, index first, index last, const Function f) noexcept nogil:
        cdef Epilogue e = self.last
        cdef const vec* x = self.x
        cdef vec* y = self.y
        cdef index plane, i, size = self.size
        cdef Channel c
        for plane in range(first, last):
            c = self.state[plane % self.channels]
            for i in range(plane * size, (plane + 1) * size):
                prefetch(y + i + AHEAD)
                y[i] = evaluate(f, before_function(e, c, x[i] - splat(c.mean), i), splat(e.p), splat(e.q))


cdef inline vec before_function(Epilogue e, Channel c, vec centred, index i) noexcept nogil:
    cdef vec z = centred * splat(c.gain) + splat(c.shift)
    return z + e.residual[i] if e.residual else z


cdef class BatchNormSlopeSums(BatchNormStep):
    """The sums of dz and of dz * (x - mean). Without `dz` that is dy; else it is worked out through the function."""

    cdef const vec* dy
    cdef vec* dz

    def __init__(self, dy, dz, **common):
        super().__init__(**common)
        self.dy, self.dz = self.planes(dy), NULL if dz is None else self.planes(dz)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        if self.last.function == CLIP:
            self.add_up(first, last, CLIP)
        elif self.last.function == SILU:
            self.add_up(first, last, SILU)
        elif self.last.function == HARD_SWISH:
            self.add_up(first, last, HARD_SWISH)
        else:
            self.add_up(first, last, self.last.function)

    cdef inline void add_up(self, index first, index last, const Function f) noexcept nogil:
        cdef Epilogue e = self.last
        cdef const vec* x = self.x
        cdef const vec* dy = self.dy
        cdef vec* dz = self.dz
        cdef vec d, slope, sum_a, sum_b, dot_a, dot_b
        cdef index plane, run, start, i, size = self.size
        cdef Total total, dot
        cdef Channel c
        for plane in range(first, last):
            c = self.state[plane % self.channels]
            sum_a = sum_b = dot_a = dot_b = splat(0)
            total = dot = nothing()
            for run in range(blocks(size, RUN)):
                start = plane * size + run * RUN
                for i in range(start, min(start + RUN, (plane + 1) * size)):
                    prefetch(x + i + AHEAD)
                    prefetch(dy + i + AHEAD)
                    d, slope = x[i] - splat(c.mean), dy[i]
                    if dz:
                        slope = dz[i] = chain_rule(f, slope, before_function(e, c, d, i), splat(e.p), splat(e.q))
                    sum_a, sum_b = sum_b, sum_a + slope
                    dot_a, dot_b = dot_b, dot_a + slope * d
                sum_a = sum_b = carry(&total, sum_a + sum_b)
                dot_a = dot_b = carry(&dot, dot_a + dot_b)
            self.sums[plane] = Sums(lane_sum(total.sum), lane_sum(dot.sum), 0)


cdef class BatchNormSlopes(BatchNormStep):
    """dscale and dshift, either of which may be None; and, `on_batch`, what the statistics add to dx."""

    cdef float* dscale
    cdef float* dshift
    cdef bint on_batch

    def __init__(self, dscale, dshift, bint on_batch, **common):
        super().__init__(**common)
        self.dscale, self.dshift = floats(dscale, self.channels, True), floats(dshift, self.channels, True)
        self.on_batch, self.items, self.grain = on_batch, self.channels, 128

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef double total, dot, count = <double>self.samples * self.size
        cdef index c, bundle
        for c in range(first, last):
            total = dot = 0
            for bundle in range(self.bundles):
                total += self.sums[bundle * self.channels + c].first
                dot += self.sums[bundle * self.channels + c].second
            dot *= self.state[c].inverse
            if self.dshift:
                self.dshift[c] = total
            if self.dscale:
                self.dscale[c] = dot
            if self.on_batch:
                self.state[c].level, self.state[c].tilt = total / count, dot * self.state[c].inverse / count


cdef class BatchNormBackward(BatchNormStep):
    cdef const vec* dy
    cdef vec* dx

    def __init__(self, dy, dx, **common):
        super().__init__(**common)
        self.dy, self.dx = self.planes(dy), self.planes(dx)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef const vec* x = self.x
        cdef const vec* dy = self.dy
        cdef vec* dx = self.dx
        cdef index plane, i
        cdef Channel c
        cdef bits live
        for plane in range(first, last):
            c, live = self.state[plane % self.channels], live_lanes(self.samples, plane // self.channels)
            for i in range(plane * self.size, (plane + 1) * self.size):
                dx[i] = keep(live, (dy[i] - splat(c.level) - (x[i] - splat(c.mean)) * splat(c.tilt)) * splat(c.gain))
