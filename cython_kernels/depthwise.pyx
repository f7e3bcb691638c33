# Depthwise convolution: each channel has one filter of its own.
#
# Both passes copy a source plane into a padded one in scratch memory, where a window is a pixel
# offset plus a tap offset, and sum a window for each pixel of the target. Going backward, the source
# is dy, and a stride sorts the pixels of dx into phases that meet different taps.

cdef enum:
    PIXEL_RUN = 8     # pixels summed side by side, or half as many where `x` needs registers too
    CHANNEL_RUN = 32  # channels taken from each bundle in turn, so that even small planes make a stream

cdef struct Phase:
    const index* pixels   # in the target
    const index* windows  # in the padded source
    index count, earlier  # of pixels: its own, and those of the phases before it
    index first_tap, last_tap

cdef struct Planes:
    const vec* padded
    const vec* next_source
    const vec* x
    vec* target
    index size
    const index* steps  # for each tap: its offset in a window,
    const vec* w        # its weight,
    vec* dw             # and that weight's gradient
    float bias, floor


cdef inline void sum_windows(Planes p, Phase phase, index first, const int count, const bint learns) noexcept nogil:
    """`count` of a phase's pixels. Where the weights learn, the value under a tap serves both gradients."""
    cdef vec[PIXEL_RUN] sums, x
    cdef const vec* window[PIXEL_RUN]
    cdef vec value, dw
    cdef index j, tap, ahead = p.size + phase.earlier + first
    for j in range(count):
        sums[j], window[j] = splat(p.bias), at(p.padded, phase.windows[first + j])
        x[j] = p.x[phase.pixels[first + j]] if learns else splat(0)
        if j * LANES % 16 == 0:  # a cache line of each next plane, which arrives while this one is summed
            prefetch(at(p.next_source, phase.windows[first + j]))
            prefetch(p.target + ahead + j)
            if learns:
                prefetch(p.x + ahead + j)
    for tap in range(phase.first_tap, phase.last_tap):
        dw = p.dw[tap]
        for j in range(count):
            value = at(window[j], p.steps[tap])[0]
            sums[j] += p.w[tap] * value
            dw += x[j] * value
        if learns:
            p.dw[tap] = dw
    for j in range(count):
        p.target[phase.pixels[first + j]] = at_least(sums[j], splat(p.floor))


cdef inline void sum_phase(Planes p, Phase phase, const bint learns) noexcept nogil:
    cdef index i = 0
    while not learns and i + PIXEL_RUN <= phase.count:
        sum_windows(p, phase, i, PIXEL_RUN, False)
        i += PIXEL_RUN
    while i + PIXEL_RUN // 2 <= phase.count:
        sum_windows(p, phase, i, PIXEL_RUN // 2, learns)
        i += PIXEL_RUN // 2
    for i in range(i, phase.count):
        sum_windows(p, phase, i, 1, learns)


cdef class Depthwise(Kernel):
    """y from x; or dx from dy and, given `x` and `dw`, the weight gradient too.

    `places` puts the source's pixels in a plane of `padded` vectors. `phases` are (pixels, windows,
    how many taps), and name each pixel of the target once. `taps` and `steps` follow their order.
    An item is a channel in one share of the bundles, and each share has a copy of `dw` to itself.
    """

    cdef const vec* source
    cdef const vec* x
    cdef vec* target
    cdef const float* w
    cdef const float* bias
    cdef float* dw
    cdef const index* places
    cdef const index* taps
    cdef const index* steps
    cdef Phase* phases
    cdef const index* border
    cdef index bundles, channels, shares, source_size, size, tap_count, phase_count, padded
    cdef Epilogue last

    def __init__(self, source, w, target, index bundles, index channels, index shares, places, index padded,
                 phases, taps, steps, bias=None, residual=None, function=None, x=None, dw=None):
        self.places, self.source_size, self.padded = offsets(self, places), len(places), padded
        self.border = offsets(self, np.setdiff1d(np.arange(padded), places, assume_unique=True))
        self.taps, self.steps = table(self, taps), offsets(self, steps)
        self.phases = <Phase*>table(self, np.zeros(len(phases) * sizeof(Phase) // sizeof(index)))
        for i, (pixels, windows, count) in enumerate(phases):
            self.phases[i] = Phase(
                table(self, pixels), offsets(self, windows), len(pixels), self.size,
                self.tap_count, self.tap_count + count,
            )
            self.size += len(pixels)
            self.tap_count += count
        self.bundles, self.channels, self.shares, self.phase_count = bundles, channels, shares, len(phases)
        self.source = vectors(source, bundles * channels * self.source_size)
        self.target = vectors(target, bundles * channels * self.size)
        self.x = vectors(x, bundles * channels * self.size, dw is None)
        self.w, self.bias = floats(w, channels * self.tap_count), floats(bias, channels, True)
        self.dw = floats(dw, shares * channels * self.tap_count, True)
        self.items, self.last = shares * channels, epilogue(residual, function, bundles * channels * self.size)
        self.scratch = (padded + 2 * min(channels, <index>CHANNEL_RUN) * self.tap_count) * sizeof(vec)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef index share, channel, count, bundle, c, i, taps = self.tap_count
        cdef vec* w = <vec*>scratch + self.padded
        cdef vec* dw
        for i in range(self.padded - self.source_size):
            at(<vec*>scratch, self.border[i])[0] = splat(0)
        while first < last:
            share, channel = first // self.channels, first % self.channels
            count = take(min(last - first, self.channels - channel), CHANNEL_RUN)
            dw = w + count * taps
            for c in range(count):
                for i in range(taps):
                    w[c * taps + i], dw[c * taps + i] = splat(self.w[(channel + c) * taps + self.taps[i]]), splat(0)
            for bundle in range(self.bundles * share // self.shares, self.bundles * (share + 1) // self.shares):
                for c in range(count):
                    self.convolve(bundle, channel + c, <vec*>scratch, w + c * taps, dw + c * taps)
            if self.dw:
                for c in range(count):
                    for i in range(taps):
                        self.dw[(first + c) * taps + self.taps[i]] = lane_sum(dw[c * taps + i])
            first += count

    cdef inline void convolve(self, index bundle, index channel, vec* padded, const vec* w, vec* dw) noexcept nogil:
        cdef index i, plane = bundle * self.channels + channel
        cdef const vec* source = self.source + plane * self.source_size
        cdef const vec* x = self.x + (plane * self.size if self.dw else 0)
        cdef const index* places = self.places
        cdef Planes p = Planes(
            padded, source + self.source_size, x, self.target + plane * self.size, self.size, self.steps, w, dw,
            self.bias[channel] if self.bias else 0, self.last.floor,
        )
        for i in range(self.source_size):
            at(padded, places[i])[0] = source[i]
        for i in range(self.phase_count):
            if self.dw:
                sum_phase(p, self.phases[i], True)
            else:
                sum_phase(p, self.phases[i], False)
        if not self.last.is_floor:
            finish(self.last, self.target, plane * self.size, (plane + 1) * self.size)
