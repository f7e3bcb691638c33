# Depthwise convolution: each channel has one filter of its own. A plane is copied into a padded
# one in scratch memory, where a window is a pixel offset plus a tap offset. An item is a channel.

cdef enum:
    RUN = 4  # pixels or taps summed side by side


cdef class DepthwiseBase(Kernel):
    cdef const vec* x
    cdef const float* w
    cdef const index* places  # of the input's pixels in the padded plane
    cdef const index* pixels  # of the windows in it
    cdef const index* taps
    cdef index groups, size, out_size, tap_count, padded

    def __init__(self, x, w, index groups, index channels, places, pixels, taps, index padded):
        self.x, self.w, self.groups, self.items, self.padded = vectors(x), floats(w), groups, channels, padded
        self.places, self.pixels, self.taps = offsets(self, places), offsets(self, pixels), offsets(self, taps)
        self.size, self.out_size, self.tap_count = len(places), len(pixels), len(taps)
        self.scratch = (2 * padded + self.tap_count) * sizeof(vec)

    cdef inline void pad(self, index plane, vec* padded) noexcept nogil:
        cdef const vec* x = self.x + plane * self.size
        cdef const index* places = self.places
        cdef index i
        for i in range(self.size):
            at(padded, places[i])[0] = x[i]


cdef class Depthwise(DepthwiseBase):
    cdef const float* bias
    cdef vec* y
    cdef bint relu

    def __init__(self, bias, y, bint relu, **geometry):
        super().__init__(**geometry)
        self.bias, self.y, self.relu = floats(bias), vectors(y), relu

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef vec* padded = <vec*>scratch
        cdef index group, channel, plane, pixel
        clear(padded, self.padded)
        for group in range(self.groups):
            for channel in range(first, last):
                plane = group * self.items + channel
                self.pad(plane, padded)
                pixel = 0
                while pixel + RUN <= self.out_size:
                    self.windows(padded, channel, plane, pixel, RUN)
                    pixel += RUN
                for pixel in range(pixel, self.out_size):
                    self.windows(padded, channel, plane, pixel, 1)

    cdef inline void windows(self, const vec* padded, index channel, index plane, index pixel,
                             const int count) noexcept nogil:
        cdef vec[RUN] sums
        cdef const vec* window[RUN]
        cdef const float* w = self.w + channel * self.tap_count
        cdef index j, tap
        for j in range(count):
            sums[j] = splat(self.bias[channel] if self.bias else 0)
            window[j] = at(padded, self.pixels[pixel + j])
        for tap in range(self.tap_count):
            for j in range(count):
                sums[j] += splat(w[tap]) * at(window[j], self.taps[tap])[0]
        for j in range(count):
            self.y[plane * self.out_size + pixel + j] = at_least(sums[j], floor_of(self.relu))


cdef class DepthwiseBackward(DepthwiseBase):
    """dx and dw; either may be None."""

    cdef const vec* dy
    cdef vec* dx
    cdef float* dw

    def __init__(self, dy, dx, dw, **geometry):
        super().__init__(**geometry)
        self.dy, self.dx, self.dw = vectors(dy), vectors(dx), floats(dw)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef vec* padded = <vec*>scratch
        cdef vec* slopes = padded + self.padded
        cdef vec* sums = slopes + self.padded
        cdef index group, channel, plane, tap, i
        clear(padded, self.padded)
        for channel in range(first, last):
            clear(sums, self.tap_count)
            for group in range(self.groups):
                plane = group * self.items + channel
                self.pad(plane, padded)
                self.expect(plane + self.items if group + 1 < self.groups else channel + 1)
                clear(slopes, self.padded)
                tap = 0
                while tap + 3 <= self.tap_count:
                    self.sweep(padded, slopes, sums, channel, plane, tap, 3)
                    tap += 3
                for tap in range(tap, self.tap_count):
                    self.sweep(padded, slopes, sums, channel, plane, tap, 1)
                if self.dx:
                    for i in range(self.size):
                        self.dx[plane * self.size + i] = at(slopes, self.places[i])[0]
            if self.dw:
                for tap in range(self.tap_count):
                    self.dw[channel * self.tap_count + tap] = lane_sum(sums[tap])

    cdef inline void expect(self, index plane) noexcept nogil:
        """Ask for the start of the next plane, which the hardware cannot guess."""
        cdef index i
        for i in range(min(self.size, 64)):
            prefetch(self.x + plane * self.size + i)
            prefetch(self.dx + plane * self.size + i)
        for i in range(min(self.out_size, 64)):
            prefetch(self.dy + plane * self.out_size + i)

    cdef inline void sweep(self, const vec* padded, vec* slopes, vec* sums, index channel, index plane,
                           index first, const int count) noexcept nogil:
        """Pass over the plane with `count` taps, as far apart as can be so that they rarely meet."""
        cdef vec[RUN] w, total
        cdef index[RUN] taps, offset
        cdef const vec* dy = self.dy + plane * self.out_size
        cdef const index* pixels = self.pixels
        cdef index j, pixel, place
        cdef vec slope
        for j in range(count):
            taps[j] = first // 3 + j * (self.tap_count // 3) if count == 3 else first
            w[j], total[j] = splat(self.w[channel * self.tap_count + taps[j]]), sums[taps[j]]
            offset[j] = self.taps[taps[j]]
        for pixel in range(self.out_size):
            slope, place = dy[pixel], pixels[pixel]
            for j in range(count):
                total[j] += slope * at(padded, place + offset[j])[0]
                at(slopes, place + offset[j])[0] += slope * w[j]
        for j in range(count):
            sums[taps[j]] = total[j]
