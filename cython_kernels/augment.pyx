# Augmentation works on the caller's layout, before packing, since every sample moves its own way.

cdef struct Image:
    index channels, height, width
    index channel_step, row_step, column_step

cdef struct Distortion:
    index shift
    bint flip
    float rotate, scale, erase, crop

cdef enum Outside:  # what comes in from outside an image
    ZEROS, EDGES, AS_ITS_BORDER

FILLS = dict(zero=ZEROS, edge=EDGES, auto=AS_ITS_BORDER)


cdef inline float uniform(uint64_t* key, float low, float high) noexcept nogil:
    key[0] = scramble(key[0])
    return low + (high - low) * (key[0] >> 40) / <float>(1 << 24)


cdef struct Crop:  # the part of an image that is kept: its sides as shares of the image's, and its middle's offset
    float height, width, down, right


cdef Crop random_crop(Image p, float least, uint64_t key) noexcept nogil:
    """From `least` to all of the area, stretched by up to 4:3 either way, and inside the image."""
    cdef float area = uniform(&key, least, 1), stretch = math.expf(uniform(&key, -1, 1) * math.logf(4.0 / 3))
    cdef float height = min(<float>1, math.sqrtf(area / stretch)), width = min(<float>1, math.sqrtf(area * stretch))
    cdef float down = uniform(&key, -0.5, 0.5) * (1 - height) * (p.height - 1)
    return Crop(height, width, down, uniform(&key, -0.5, 0.5) * (1 - width) * (p.width - 1))


cdef struct Motion:
    Crop crop
    float down, right, mirror, cosine, sine, middle_row, middle_column


cdef Motion random_motion(Image p, Distortion most, uint64_t* key) noexcept nogil:
    cdef Crop crop = random_crop(p, most.crop, ~key[0]) if most.crop < 1 else Crop(1, 1, 0, 0)
    cdef float down = math.floorf(uniform(key, -most.shift, most.shift + 1))
    cdef float right = math.floorf(uniform(key, -most.shift, most.shift + 1))
    cdef float mirror = -1 if uniform(key, 0, 1) < 0.5 and most.flip else 1
    cdef float angle = uniform(key, -most.rotate, most.rotate) * math.M_PI / 180
    cdef float zoom = uniform(key, 1 - most.scale, 1 + most.scale)
    cdef float cosine = math.cosf(angle) / zoom, sine = math.sinf(angle) / zoom
    return Motion(crop, down, right, mirror, cosine, sine, (p.height - 1) / <float>2, (p.width - 1) / <float>2)


cdef inline (vec, vec) source_of(Motion m, vec row, vec column) noexcept nogil:
    """The row and the column that each pixel comes from, counted from 1."""
    cdef vec v = (row - m.middle_row - m.down) * m.crop.height + m.crop.down
    cdef vec u = (column - m.middle_column - m.right) * m.mirror * m.crop.width + m.crop.right
    cdef vec one = splat(1)
    return m.cosine * v + m.sine * u + m.middle_row + one, m.cosine * u - m.sine * v + m.middle_column + one


def corner_sources(index count, Clock clock not None, Image p, Distortion most):
    """For each sample, `source_of` the pixels (0, 0), (height, 0) and (0, width)."""
    cdef vec row = keep(equal(lane_numbers(), splat(1)), splat(p.height)), top
    cdef vec column = keep(equal(lane_numbers(), splat(2)), splat(p.width)), left
    cdef float[LANES] tops, lefts
    cdef uint64_t key
    found = []
    for sample in range(count):
        key = random_key(clock, 0, sample)
        top, left = source_of(random_motion(p, most, &key), row, column)
        store(tops, top)
        store(lefts, left)
        found.append([(tops[corner], lefts[corner]) for corner in range(3)])
    return np.reshape(found, (count, 3, 2))


cdef inline void locate(vec place, index size, bint nearest, bint edges, float* whole, float* part) noexcept nogil:
    """Along one axis of the framed image: the pixel before each place, and the way from it to the next."""
    place = choose(greater(place, splat(edges)), at_most(place, splat(size + 1 - edges)), splat(edges))
    if nearest:
        place = truncated(place + splat(0.5))
    place = keep(greater(splat(size + 1), place), place)  # what is past the frame reads its first zeros
    store(whole, truncated(place))
    store(part, place - truncated(place))


cdef class Augment(Kernel):
    """Crop, shift, flip, rotate, scale and erase each image. With `nearest`, interpolation makes no new values."""

    cdef const void* source
    cdef bint is_bytes, nearest
    cdef Outside fill
    cdef float* y
    cdef Clock clock
    cdef Image image
    cdef Distortion most

    def __init__(self, batch, y, Clock clock not None, Image image, Distortion most, str fill, bint nearest):
        cdef index count = len(batch) * image.channels * image.height * image.width
        self.source, self.is_bytes, self.y = batch_address(batch, count), batch.itemsize == 1, floats(y, count)
        self.clock, self.image, self.most, self.fill, self.nearest = clock, image, most, FILLS[fill], nearest
        self.items = len(batch)
        self.scratch = image.channels * (image.height + 2) * (image.width + 2) * sizeof(float)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef index sample, size = self.image.channels * self.image.height * self.image.width
        cdef uint64_t key
        memset(scratch, 0, self.scratch)
        for sample in range(first, last):
            key = random_key(self.clock, 0, sample)
            self.frame(sample * size, <float*>scratch)
            self.warp(<float*>scratch, self.y + sample * size, &key)
            if uniform(&key, 0, 1) < self.most.erase:
                self.erase(self.y + sample * size, &key)

    cdef void frame(self, index start, float* framed) noexcept nogil:
        """Copy an image into a border of zeros, so that interpolation needs no cases."""
        cdef Image p = self.image
        cdef index c, row, column, source
        cdef float* line
        for c in range(p.channels):
            for row in range(p.height):
                line = framed + (c * (p.height + 2) + row + 1) * (p.width + 2) + 1
                source = start + c * p.channel_step + row * p.row_step
                if self.is_bytes:
                    for column in range(p.width):
                        line[column] = (<const uint8_t*>self.source)[source + column * p.column_step] / <float>255
                else:
                    for column in range(p.width):
                        line[column] = (<const float*>self.source)[source + column * p.column_step]

    cdef bint lies_on_black(self, const float* framed) noexcept nogil:
        """Whether a quarter of the image's border is zero. Even a garment on black leaves that much."""
        cdef Image p = self.image
        cdef index c, i, zeros = 0, pitch = p.width + 2
        cdef const float* corner
        cdef bint black
        cdef index[4] sides
        cdef index side
        for i in range(max(p.height, p.width)):
            sides[0], sides[1] = i % p.width, (p.height - 1) * pitch + i % p.width
            sides[2], sides[3] = i % p.height * pitch, i % p.height * pitch + p.width - 1
            for side in range(4):
                black, corner = True, framed + pitch + 1
                for c in range(p.channels):
                    black &= corner[c * (p.height + 2) * pitch + sides[side]] == 0
                zeros += black
        return zeros >= max(p.height, p.width)

    cdef void warp(self, const float* framed, float* y, uint64_t* key) noexcept nogil:
        cdef Image p = self.image
        cdef Motion motion = random_motion(p, self.most, key)
        cdef index c, row, group, start, i, pitch = p.width + 2
        cdef float[LANES] tops, lefts, downs, rights
        cdef vec top, left
        cdef float upper, lower
        cdef const float* near
        cdef float* pixel
        cdef bint edges = self.fill == EDGES or (self.fill == AS_ITS_BORDER and not self.lies_on_black(framed))
        for row in range(p.height):
            for group in range(blocks(p.width, LANES)):
                start = group * LANES
                top, left = source_of(motion, splat(row), splat(start) + lane_numbers())
                locate(top, p.height, self.nearest, edges, tops, downs)
                locate(left, p.width, self.nearest, edges, lefts, rights)
                for c in range(p.channels):
                    pixel = y + c * p.channel_step + row * p.row_step + start * p.column_step
                    for i in range(min(<index>LANES, p.width - start)):
                        near = framed + (c * (p.height + 2) + <index>tops[i]) * pitch + <index>lefts[i]
                        upper = near[0] + rights[i] * (near[1] - near[0])
                        lower = near[pitch] + rights[i] * (near[pitch + 1] - near[pitch])
                        pixel[i * p.column_step] = upper + downs[i] * (lower - upper)

    cdef void erase(self, float* y, uint64_t* key) noexcept nogil:
        """Zero a rectangle whose sides are 15% to 50% of the image's."""
        cdef Image p = self.image
        cdef index height = <index>(p.height * uniform(key, 0.15, 0.5) + 0.5)
        cdef index width = <index>(p.width * uniform(key, 0.15, 0.5) + 0.5)
        cdef index top = <index>(uniform(key, 0, p.height - height) + 0.5)
        cdef index left = <index>(uniform(key, 0, p.width - width) + 0.5)
        cdef index c, row, column
        for c in range(p.channels):
            for row in range(top, min(top + height, p.height)):
                for column in range(left, min(left + width, p.width)):
                    y[c * p.channel_step + row * p.row_step + column * p.column_step] = 0
