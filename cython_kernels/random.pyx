# Random numbers for each element. They are a hash of the seed, the step, the node, the sample and the element.

cdef struct Keys:  # the two halves of each lane's `random_key`
    bits low, high


cdef inline vec from_one_to_two(Keys keys, index element) noexcept nogil:
    """MurmurHash3's finaliser of (key, element), read as a float in [1, 2)."""
    cdef bits noise = keys.low + <uint32_t>element * 0x9e3779b9U
    noise = (noise ^ (noise >> 16)) * 0x85ebca6bU + keys.high
    noise = (noise ^ (noise >> 13)) * 0xc2b2ae35U
    return as_vec(noise >> 9 | 0x3f800000U)


cdef class Random(Kernel):
    """An item is one of the `size` elements of a bundle. Idle lanes repeat the last sample's numbers."""

    cdef vec* y
    cdef Clock clock
    cdef uint64_t stream
    cdef index samples, size

    def __init__(self, y, Clock clock not None, uint64_t stream, index samples, index size):
        self.stream, self.samples, self.size = stream, samples, size
        self.items, self.grain = blocks(samples, LANES) * size, STREAM
        self.y, self.clock = vectors(y, self.items), clock

    cdef Keys keys_of(self, index bundle) noexcept nogil:
        cdef uint32_t[LANES] lows, highs
        cdef uint64_t key
        cdef Keys keys
        cdef index lane
        for lane in range(LANES):
            key = random_key(self.clock, self.stream, min(bundle * LANES + lane, self.samples - 1))
            lows[lane], highs[lane] = <uint32_t>key, <uint32_t>(key >> 32)
        keys.low = as_bits(load(<float*>lows))
        keys.high = as_bits(load(<float*>highs))
        return keys


cdef class Dropout(Random):
    """Zero elements at `rate` and scale up the rest. The backward pass is this again, on dy."""

    cdef const vec* x
    cdef float rate, gain

    def __init__(self, x, double rate, **common):
        super().__init__(**common)
        self.x, self.rate, self.gain = vectors(x, self.items), rate, 1 / (1 - rate)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef vec threshold = splat(1 + self.rate), gain = splat(self.gain)
        cdef Keys keys
        cdef index bundle, i
        for bundle in range(first // self.size, blocks(last, self.size)):
            keys = self.keys_of(bundle)
            for i in range(max(first, bundle * self.size), min(last, (bundle + 1) * self.size)):
                self.y[i] = keep(~greater(threshold, from_one_to_two(keys, i - bundle * self.size)), self.x[i] * gain)


cdef class Noise(Random):
    """Uniform in [0, 1); or, if `is_normal`, standard normal by Box and Muller's method."""

    cdef bint is_normal

    def __init__(self, bint is_normal, **common):
        super().__init__(**common)
        self.is_normal = is_normal

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef vec drawn, angle
        cdef Keys keys
        cdef index bundle, i, element
        for bundle in range(first // self.size, blocks(last, self.size)):
            keys = self.keys_of(bundle)
            for i in range(max(first, bundle * self.size), min(last, (bundle + 1) * self.size)):
                element = i - bundle * self.size
                drawn = from_one_to_two(keys, 2 * element)
                if self.is_normal:  # half a turn gives each sine as often as a whole one does
                    angle = (from_one_to_two(keys, 2 * element + 1) - splat(1.5)) * splat(math.M_PI)
                    self.y[i] = root(splat(-2) * log(splat(2) - drawn)) * sine(angle)
                else:
                    self.y[i] = drawn - splat(1)
