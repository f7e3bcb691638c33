# Winograd convolution, for stride 1: F(4x4, 3x3) and F(2x2, 5x5), which share their 6x6 patches.
#
#     y = A' [(G w G') * (B' x B)] A
#
# Between the transforms lie 36 plain products, one for each position in the patch. The backward
# pass is the exact adjoint, so both gradients start from one transform of dy. The interpolation
# points 0, +-2/3, +-3/2 and infinity round several times less than 0, +-1 and +-2.

cdef struct Tiling:
    index bundles, inputs, outputs        # bundles of samples; channels
    index height, width, top, left       # the input, and its padding
    index out_height, out_width, kernel

cdef struct Place:  # where a patch lies in a plane, perhaps partly outside it
    index start, row, column, height, width

cdef enum:
    ROW = 4 * SPAN + 2  # the most columns under a span of patches

cdef vec[ROW] NO_ROW  # zeros, for the padding above and below

cdef struct Fresh:  # no other patch of the band has reached this one's pixels from the row `top` and column `left` on
    index top, left
    index shared, seam  # its first rows, which the band above owns; and where they start in this band's seam


cdef inline vec near(const int n) noexcept nogil:
    """The nth power of the point 2/3."""
    return splat(math.pow(2.0 / 3, n))


cdef inline vec far(const int n) noexcept nogil:
    """The nth power of the point 3/2."""
    return splat(math.pow(1.5, n))


# The transforms along one axis. Each reads d[0], d[s], ... and writes v[0], v[t], ...

cdef inline void input_line(const vec* d, index s, vec* v, index t) noexcept nogil:
    """B' d"""
    cdef vec even_near = d[4 * s] - far(2) * d[2 * s], odd_near = d[3 * s] - far(2) * d[s]
    cdef vec even_far = d[4 * s] - near(2) * d[2 * s], odd_far = d[3 * s] - near(2) * d[s]
    cdef vec zero = d[0] + even_near - near(2) * d[2 * s]
    cdef vec infinity = d[s] + d[5 * s] - (near(2) + far(2)) * d[3 * s]
    v[0], v[5 * t] = zero, infinity
    v[t], v[2 * t] = even_near + near(1) * odd_near, even_near - near(1) * odd_near
    v[3 * t], v[4 * t] = even_far + far(1) * odd_far, even_far - far(1) * odd_far


cdef inline void input_adjoint(const vec* d, index s, vec* v, index t) noexcept nogil:
    """B d"""
    cdef vec zero = d[0], infinity = d[5 * s]
    cdef vec even_near = d[s] + d[2 * s], odd_near = d[s] - d[2 * s]
    cdef vec even_far = d[3 * s] + d[4 * s], odd_far = d[3 * s] - d[4 * s]
    v[0], v[5 * t] = zero, infinity
    v[t] = infinity - far(1) * odd_near - near(1) * odd_far
    v[2 * t] = -far(2) * even_near - near(2) * even_far - (near(2) + far(2)) * zero
    v[3 * t] = near(1) * odd_near + far(1) * odd_far - (near(2) + far(2)) * infinity
    v[4 * t] = zero + even_near + even_far


cdef inline void output_line(const vec* d, index s, vec* v, index t, const int n) noexcept nogil:
    """A' d, with n results. It is also G' d, once d is scaled."""
    cdef vec even_near = d[s] + d[2 * s], odd_near = d[s] - d[2 * s]
    cdef vec even_far = d[3 * s] + d[4 * s], odd_far = d[3 * s] - d[4 * s]
    cdef vec value
    cdef int i
    v[0] = d[0] + even_near + even_far
    for i in range(1, n):
        value = near(i) * (odd_near if i % 2 else even_near) + far(i) * (odd_far if i % 2 else even_far)
        v[i * t] = value + d[5 * s] if i == n - 1 else value


cdef inline void output_adjoint(const vec* d, index s, vec* v, index t, const int n) noexcept nogil:
    """A d: the polynomial with n coefficients d, at the six points. It is also G d, before scaling."""
    cdef vec even_near = d[0], odd_near = near(1) * d[s], even_far = d[0], odd_far = far(1) * d[s]
    cdef int i
    for i in range(2, n):
        if i % 2:
            odd_near, odd_far = odd_near + near(i) * d[i * s], odd_far + far(i) * d[i * s]
        else:
            even_near, even_far = even_near + near(i) * d[i * s], even_far + far(i) * d[i * s]
    v[0], v[5 * t] = d[0], d[(n - 1) * s]
    v[t], v[2 * t] = even_near + odd_near, even_near - odd_near
    v[3 * t], v[4 * t] = even_far + odd_far, even_far - odd_far


# What G has that A has not, at each position: one over the product of a point's distances to the others.
LAGRANGE_LINE = [1, -81.0 / 130, -81.0 / 130, 8.0 / 65, 8.0 / 65, 1]
cdef float[36] LAGRANGE = np.outer(LAGRANGE_LINE, LAGRANGE_LINE).ravel().tolist()


# The transforms of a whole patch. Its 36 positions lie `apart` vectors from each other.

cdef inline void to_points(const vec* d, index pitch, vec* v, index apart, const int n) noexcept nogil:
    cdef vec[36] half
    cdef index i
    for i in range(n):
        output_adjoint(d + i, pitch, half + i, 6, n)
    for i in range(6):
        output_adjoint(half + 6 * i, 1, v + 6 * i * apart, apart, n)


cdef inline void from_points(const vec* v, index apart, vec* d, const int n) noexcept nogil:
    cdef vec[36] half
    cdef index i
    for i in range(6):
        output_line(v + 6 * i * apart, apart, half + 6 * i, 1, n)
    for i in range(n):
        output_line(half + i, 6, d + i, n, n)


cdef inline bint is_inside(Place p, const int n) noexcept nogil:
    return 0 <= p.row <= p.height - n and 0 <= p.column <= p.width - n


cdef inline bint holds(Place p, index i, index j) noexcept nogil:
    return <size_t>(p.row + i) < <size_t>p.height and <size_t>(p.column + j) < <size_t>p.width


cdef inline void expect(const vec* plane, Place p) noexcept nogil:
    """Ask for a patch ahead of time: the hardware does not foresee the jump to the next channel."""
    cdef index i, j
    for i in range(4):
        for j in range(4 * LANES // 16):
            prefetch(<float*>(plane + p.start + i * p.width) + 16 * j)


cdef inline void read_patch(const vec* plane, Place p, vec* patch, const int n) noexcept nogil:
    cdef index i, j
    for i in range(n):
        for j in range(n):
            patch[i * n + j] = plane[p.start + i * p.width + j] if holds(p, i, j) else splat(0)


cdef inline index in_a_row(const Place* places, index count) noexcept nogil:
    """How many of the patches lie side by side, from the first."""
    cdef index n = 1
    while n < count and places[n].column > places[n - 1].column:
        n += 1
    return n


cdef inline void transform_row(const vec* plane, Place p, index count, index side, vec* v, index apart,
                               index ahead) noexcept nogil:
    """`count` patches side by side, which share the work on the columns that they overlap in.

    The next channel lies `ahead`, and is asked for meanwhile.
    """
    cdef vec[6 * ROW] half
    cdef vec[6] column
    cdef const vec* rows[6]
    cdef index i, j, width = (count - 1) * side + 6
    for i in range(6):
        rows[i] = plane + p.start + i * p.width if <size_t>(p.row + i) < <size_t>p.height else &NO_ROW[0]
    for j in range(width):
        if <size_t>(p.column + j) < <size_t>p.width:
            for i in range(6):
                column[i] = rows[i][j]
                prefetch(rows[i] + j + ahead)
            input_line(column, 1, half + 6 * j, 1)
        else:
            for i in range(6):
                half[6 * j + i] = splat(0)
    for i in range(6):
        for j in range(count):
            input_line(half + 6 * side * j + i, 6, v + 6 * i * apart + j, apart)


cdef inline void row_gradient(const vec* v, index apart, vec* plane, Place p, index count, const int side,
                              Fresh fresh, vec* seam, index ahead) noexcept nogil:
    """The adjoint of `transform_row`. It overwrites the `fresh` pixels, and adds to the others."""
    cdef vec[6 * ROW] half
    cdef vec[6] line
    cdef vec* pixel
    cdef index i, j, k
    for i in range(6):
        for j in range(count):
            input_adjoint(v + 6 * i * apart + j, apart, line, 1)
            for k in range(6):
                pixel = half + 6 * (side * j + k) + i
                pixel[0] = pixel[0] + line[k] if j and k < 6 - side else line[k]
    for j in range(max(0, -p.column), min((count - 1) * side + 6, p.width - p.column)):
        input_adjoint(half + 6 * j, 1, line, 1)
        for i in range(6):
            if <size_t>(p.row + i) < <size_t>p.height:
                pixel = (seam + fresh.seam if i < fresh.shared else plane + p.start) + i * p.width + j
                prefetch(pixel + ahead)
                pixel[0] = line[i] if i >= fresh.top and j >= fresh.left else pixel[0] + line[i]


cdef inline void write_output(const vec* v, index apart, vec* plane, Place p, vec bias, vec floor,
                              const int n) noexcept nogil:
    cdef vec[16] patch
    cdef bint inside = is_inside(p, n)
    cdef index i, j
    from_points(v, apart, patch, n)
    for i in range(n):
        for j in range(n):
            if inside or holds(p, i, j):
                plane[p.start + i * p.width + j] = at_least(patch[i * n + j] + bias, floor)


cdef inline void transform_slope(const vec* plane, Place p, vec* v, index apart, const int n) noexcept nogil:
    cdef vec[16] patch
    if is_inside(p, n):
        to_points(plane + p.start, p.width, v, apart, n)
    else:
        read_patch(plane, p, patch, n)
        to_points(patch, n, v, apart, n)


cdef inline void scatter_taps(const vec* taps, float* dw, index channels, const int size) noexcept nogil:
    """From a vector for each tap to a run of taps for each channel."""
    cdef vec[LANES] square
    cdef float[26 * LANES] runs
    cdef index block, i, start
    for block in range(blocks(size, LANES)):  # the last goes first, as its vectors reach into the next run
        start = (blocks(size, LANES) - 1 - block) * LANES
        for i in range(LANES):
            square[i] = taps[min(start + i, size - 1)]
        transpose(square)
        for i in range(LANES):
            store(runs + i * size + start, square[i])
    memcpy(dw, runs, channels * size * sizeof(float))


cdef inline index spaced(index count) noexcept nogil:
    """`count` vectors, rounded up to an odd number of cache lines, so that many in a row do not collide."""
    return (blocks(count * LANES, 16) | 1) * 16 // LANES


def winograd_side(index kernel):
    """The side of the output that a patch gives."""
    return 6 - kernel + 1


def winograd_floats(index outputs, index inputs):
    """The size of transformed weights: [position][output][input], with spacing."""
    return 36 * spaced(outputs * spaced(blocks(inputs, LANES))) * LANES


cdef class Winograd(Kernel):
    """What the three kernels share: the geometry, and the transformed weights `u`.

    They take `span` patches at a time, which is at most SPAN.
    """

    cdef Tiling t
    cdef vec* u
    cdef index u_row, u_apart  # in vectors
    cdef index side, across, per_bundle, patches, span
    cdef Matrix layout         # [channel][patch], for one position

    def __init__(self, u, Tiling tiling, index span=1):
        if span > SPAN:
            raise ValueError(f"a span of {span} patches is more than {SPAN}")
        self.t, self.span = tiling, span
        self.u = <vec*>floats(u, winograd_floats(tiling.outputs, tiling.inputs))
        self.u_row = spaced(blocks(tiling.inputs, LANES))
        self.u_apart = spaced(tiling.outputs * self.u_row)
        self.side = winograd_side(tiling.kernel)
        self.across = blocks(tiling.out_width, self.side)
        self.per_bundle = self.across * blocks(tiling.out_height, self.side)
        self.patches = self.per_bundle * tiling.bundles
        self.layout = row_major(self, max(tiling.inputs, tiling.outputs), span)

    cdef vec* inputs(self, buffer, bint optional=False) except? NULL:
        return vectors(buffer, self.t.bundles * self.t.inputs * self.t.height * self.t.width, optional)

    cdef vec* outputs(self, buffer) except? NULL:
        return vectors(buffer, self.t.bundles * self.t.outputs * self.t.out_height * self.t.out_width)

    cdef float* filters(self, buffer, index copies, bint optional=False) except? NULL:
        return floats(buffer, copies * self.t.outputs * self.t.inputs * self.t.kernel * self.t.kernel, optional)

    cdef inline Matrix position(self, vec* data) noexcept nogil:
        return Matrix(data, self.layout.rows, self.layout.columns)

    cdef inline const float* weights(self, index position, index output, index channel) noexcept nogil:
        return <float*>(self.u + position * self.u_apart + output * self.u_row) + channel

    cdef void locate(self, index first, index count, Place* inputs, Place* outputs) noexcept nogil:
        cdef Tiling t = self.t
        cdef index i, bundle, row, column
        for i in range(count):
            bundle = (first + i) // self.per_bundle
            row = (first + i) % self.per_bundle // self.across * self.side
            column = (first + i) % self.across * self.side
            outputs[i] = Place(
                (bundle * t.outputs * t.out_height + row) * t.out_width + column, row, column, t.out_height, t.out_width
            )
            row, column = row - t.top, column - t.left
            inputs[i] = Place((bundle * t.inputs * t.height + row) * t.width + column, row, column, t.height, t.width)

    cdef void transform_inputs(self, const vec* x, index channels, const Place* places, index count,
                               vec* v, index apart) noexcept nogil:
        cdef index c, i, n, plane = self.t.height * self.t.width
        for c in range(channels):
            i = 0
            while i < count:
                n = in_a_row(places + i, count - i)
                transform_row(x + c * plane, places[i], n, self.side, v + c * self.span + i, apart, plane)
                i += n


cdef class WinogradWeights(Winograd):
    """u = G w G', with input channels in the lanes."""

    cdef const float* w

    def __init__(self, w, u, tiling):
        super().__init__(u, tiling)
        self.w = self.filters(w, 1)
        self.items, self.grain = self.t.outputs * blocks(self.t.inputs, LANES), 16

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef vec[25] taps
        cdef vec[36] points
        cdef index item, channel, lane, i, size = self.t.kernel * self.t.kernel, across = blocks(self.t.inputs, LANES)
        cdef const float* w
        cdef vec* u
        for item in range(first, last):
            channel = item % across * LANES
            w = self.w + (item // across * self.t.inputs + channel) * size
            u = self.u + item // across * self.u_row + item % across
            clear(taps, size)
            for lane in range(min(<index>LANES, self.t.inputs - channel)):
                for i in range(size):
                    (<float*>taps)[i * LANES + lane] = w[lane * size + i]
            if size == 9:
                to_points(taps, 3, points, 1, 3)
            else:
                to_points(taps, 5, points, 1, 5)
            for i in range(36):
                prefetch(u + i * self.u_apart + 4)  # the hardware cannot follow 36 streams
                u[i * self.u_apart] = points[i] * splat(LAGRANGE[i])


cdef class WinogradForward(Winograd):
    """An item is `span` patches by `block` output channels.

    Each position's product overwrites the inputs of the position before, which are still in the cache.
    """

    cdef const vec* x
    cdef const float* bias
    cdef vec* y
    cdef index block, apart
    cdef Epilogue last

    def __init__(self, x, u, bias, y, tiling, index span, index block, residual, function):
        super().__init__(u, tiling, span)
        self.x, self.y, self.bias = self.inputs(x), self.outputs(y), floats(bias, self.t.outputs, True)
        self.block = block
        self.last = epilogue(residual, function, self.t.bundles * self.t.outputs * self.t.out_height * self.t.out_width)
        self.apart = spaced(max(self.t.inputs, block) * span)
        self.items = blocks(self.patches, span) * blocks(self.t.outputs, block)
        self.scratch = 37 * self.apart * sizeof(vec)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef Place[SPAN] inputs, outputs
        cdef vec* m = <vec*>scratch
        cdef vec* v = m + self.apart
        cdef index item, start, count, output, rows, p, down = blocks(self.t.outputs, self.block)
        for item in range(first, last):
            start, output = item // down * self.span, item % down * self.block
            count, rows = min(self.span, self.patches - start), min(self.block, self.t.outputs - output)
            self.locate(start, count, inputs, outputs)
            self.transform_inputs(self.x, self.t.inputs, inputs, count, v, self.apart)
            for p in range(36):
                multiply(
                    Scalars(self.weights(p, output, 0), self.u_row * LANES, 1, FLOAT32),
                    self.position(v + p * self.apart), self.position(m + p * self.apart),
                    rows, count, self.t.inputs, SET,
                )
            self.write(m, output, rows, outputs, count)

    cdef void write(self, const vec* m, index output, index rows, const Place* places, index count) noexcept nogil:
        cdef vec bias, floor = splat(self.last.floor)
        cdef vec* plane
        cdef index k, i
        for k in range(rows):
            plane = self.y + (output + k) * self.t.out_height * self.t.out_width
            bias = splat(self.bias[output + k] if self.bias else 0)
            for i in range(count):
                expect(plane + self.t.out_height * self.t.out_width, places[i])
                if self.side == 4:
                    write_output(m + k * self.span + i, self.apart, plane, places[i], bias, floor, 4)
                else:
                    write_output(m + k * self.span + i, self.apart, plane, places[i], bias, floor, 2)
                if not self.last.is_floor:
                    self.finish_patch(plane - self.y, places[i])

    cdef void finish_patch(self, index plane, Place p) noexcept nogil:
        cdef index i, start
        for i in range(min(self.side, p.height - p.row)):
            start = plane + p.start + i * p.width
            finish(self.last, self.y, start, start + min(self.side, p.width - p.column))


cdef class WinogradBands(Winograd):
    """The backward pass goes in `shares`, each a band of whole rows of patches.

    A band that starts within an image overlaps the one above in dx. It puts those rows in its part of `seams`.
    """

    cdef const vec* x
    cdef vec* dx
    cdef vec* seams  # [share][channel][row][column]
    cdef index shares, seam_size

    def __init__(self, x, u, dx, seams, tiling, index shares, index span=1):
        super().__init__(u, tiling, span)
        self.x, self.dx = self.inputs(x), self.inputs(dx, True)
        self.shares, self.seam_size = shares, (self.t.kernel - 1) * self.t.width
        self.seams = vectors(seams, shares * self.t.inputs * self.seam_size, dx is None or self.t.bundles % shares == 0)

    cdef inline index first_patch(self, index share) noexcept nogil:
        return self.patches // self.across * share // self.shares * self.across


cdef class WinogradSeams(WinogradBands):
    """Adds them to dx. An item is a plane."""

    def __init__(self, **common):
        super().__init__(**common)
        self.items = self.t.bundles * self.t.inputs
        self.grain = blocks(STREAM * self.t.bundles, self.shares * self.seam_size)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef index plane, share, patch, top, i, size = self.t.height * self.t.width
        cdef const vec* seam
        for plane in range(first, last):
            for share in range(self.shares):
                patch = self.first_patch(share) - plane // self.t.inputs * self.per_bundle
                if 0 < patch < self.per_bundle:
                    top = (patch // self.across * self.side - self.t.top) * self.t.width
                    seam = self.seams + (share * self.t.inputs + plane % self.t.inputs) * self.seam_size
                    for i in range(max(0, top), min(top + self.seam_size, size)):
                        self.dx[plane * size + i] += seam[i - top]


cdef class WinogradBackward(WinogradBands):
    """dx and dw; either may be None. An item is a band by `block` input channels. Each band has its own copy of dw."""

    cdef const vec* dy
    cdef float* dw
    cdef index block, width, v_apart, m_apart, du_apart
    cdef Matrix du_layout

    def __init__(self, dy, dw, index block, **common):
        super().__init__(**common)
        self.dy, self.dw = self.outputs(dy), self.filters(dw, self.shares, True)
        self.block, self.width = block, blocks(block, LANES)
        self.v_apart, self.m_apart = spaced(block * self.span), spaced(self.t.outputs * self.span)
        self.du_apart = spaced(self.t.outputs * self.width)
        self.du_layout = row_major(self, self.t.outputs, self.width)
        self.items = self.shares * blocks(self.t.inputs, block)
        self.scratch = sizeof(vec) * (
            36 * (self.v_apart + self.m_apart + self.du_apart) + (self.width + TILE_COLUMNS) * (self.span * LANES + 1)
        )

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef index item, across = blocks(self.t.inputs, self.block)
        for item in range(first, last):
            self.share(item // across, item % across * self.block, <vec*>scratch)

    cdef void share(self, index share, index channel, vec* v) noexcept nogil:
        cdef Place[SPAN] inputs, outputs
        cdef Fresh[SPAN] fresh
        cdef vec* m = v + 36 * self.v_apart
        cdef vec* du = m + 36 * self.m_apart
        cdef index* turned_columns = <index*>(du + 36 * self.du_apart)
        cdef vec* turned = du + 36 * self.du_apart + self.width
        cdef index channels = min(self.block, self.t.inputs - channel), plane = self.t.height * self.t.width
        cdef index first = self.first_patch(share), last = self.first_patch(share + 1)
        cdef index count, p, start = first
        while start < last:
            count = min(self.span, last - start)
            self.locate(start, count, inputs, outputs)
            self.transform_slopes(outputs, count, m)
            if self.dw:
                self.transform_inputs(self.x + channel * plane, channels, inputs, count, v, self.v_apart)
            for p in range(36):
                if self.dw:
                    multiply(
                        Scalars(<float*>(m + p * self.m_apart), self.span * LANES, 1, FLOAT32),
                        turn(self.position(v + p * self.v_apart), channels, count, turned, turned_columns, False),
                        Matrix(du + p * self.du_apart, self.du_layout.rows, self.du_layout.columns),
                        self.t.outputs, blocks(channels, LANES), count * LANES, ADD if start > first else SET,
                    )
                if self.dx:  # v has served, and now takes its own gradient
                    multiply(
                        Scalars(self.weights(p, 0, channel), 1, self.u_row * LANES, FLOAT32),
                        self.position(m + p * self.m_apart), self.position(v + p * self.v_apart),
                        channels, count, self.t.outputs, SET,
                    )
            if self.dx:
                for p in range(count):
                    fresh[p] = self.fresh_part(inputs[p], start + p, first)
                self.add_input_gradients(v, share, channel, channels, inputs, fresh, count)
            start += count
        if self.dw:
            self.write_weight_gradient(du, share, channel, channels)

    cdef void transform_slopes(self, const Place* places, index count, vec* m) noexcept nogil:
        cdef index k, i, plane = self.t.out_height * self.t.out_width
        for k in range(self.t.outputs):
            for i in range(count):
                expect(self.dy + (k + 1) * plane, places[i])
                if self.side == 4:
                    transform_slope(self.dy + k * plane, places[i], m + k * self.span + i, self.m_apart, 4)
                else:
                    transform_slope(self.dy + k * plane, places[i], m + k * self.span + i, self.m_apart, 2)

    cdef Fresh fresh_part(self, Place p, index patch, index first) noexcept nogil:
        """For a patch of the band that starts at `first`."""
        cdef index overlap = 6 - self.side, below = (patch - first) // self.across * self.side
        cdef bint has_seam = first % self.per_bundle and patch // self.per_bundle == first // self.per_bundle
        return Fresh(
            top=overlap if below and p.row != -self.t.top else 0,
            left=0 if p.column == -self.t.left else overlap,
            shared=max(<index>0, overlap - below) if has_seam else 0,
            seam=below * p.width + p.column,
        )

    cdef void add_input_gradients(self, const vec* v, index share, index channel, index channels, const Place* places,
                                  const Fresh* fresh, index count) noexcept nogil:
        cdef index c, i, n, plane = self.t.height * self.t.width
        cdef vec* dx
        cdef vec* seam
        for c in range(channels):
            i, dx = 0, self.dx + (channel + c) * plane
            seam = self.seams + ((share * self.t.inputs + channel + c) * self.seam_size if self.seams else 0)
            while i < count:
                n = in_a_row(places + i, count - i)
                if self.side == 4:
                    row_gradient(v + c * self.span + i, self.v_apart, dx, places[i], n, 4, fresh[i], seam, plane)
                else:
                    row_gradient(v + c * self.span + i, self.v_apart, dx, places[i], n, 2, fresh[i], seam, plane)
                i += n

    cdef void write_weight_gradient(self, const vec* du, index share, index channel, index channels) noexcept nogil:
        cdef vec[25] taps
        cdef vec[36] points
        cdef index k, j, i, size = self.t.kernel * self.t.kernel
        cdef float* dw
        for k in range(self.t.outputs):
            for j in range(blocks(channels, LANES)):
                for i in range(36):
                    points[i] = du[i * self.du_apart + k * self.width + j] * splat(LAGRANGE[i])
                dw = self.dw + ((share * self.t.outputs + k) * self.t.inputs + channel + j * LANES) * size
                if size == 9:
                    from_points(points, 1, taps, 3)
                    scatter_taps(taps, dw, min(<index>LANES, channels - j * LANES), 9)
                else:
                    from_points(points, 1, taps, 5)
                    scatter_taps(taps, dw, min(<index>LANES, channels - j * LANES), 25)
