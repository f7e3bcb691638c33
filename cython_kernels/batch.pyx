# Between the caller's [sample][element] arrays and the kernels' [bundle][element][lane].


cdef tuple BATCH_TYPES = (np.dtype(np.float32), np.dtype(np.uint8))


cdef const void* batch_address(batch, index count) except NULL:
    if batch.size != count or batch.dtype not in BATCH_TYPES:
        raise ValueError(f"expected {count} numbers of float32 or uint8, found {batch.size} of {batch.dtype}")
    return address(batch)


cdef class Pack(Kernel):
    """Put a float32 batch, or a uint8 one divided by 255, into lanes.

    Idle lanes repeat the last sample. They thus stay finite wherever it does, and the zero
    gradient that the loss gives them stays zero all the way down.
    """

    cdef const void* source
    cdef vec* y
    cdef index samples, size
    cdef bint is_bytes
    cdef readonly bint finite  # whether the batch held no NaN or infinity

    def __init__(self, y, index samples, index size):
        self.y, self.samples, self.size = vectors(y, blocks(samples, LANES) * size), samples, size
        self.items = blocks(samples, LANES) * blocks(size, LANES)
        self.grain = STREAM // LANES

    def read(self, batch):
        """Name the batch for the next run."""
        self.source = batch_address(batch, self.samples * self.size)
        self.is_bytes, self.finite = batch.itemsize == 1, True

    cdef inline vec fetch(self, index start, index count) noexcept nogil:
        cdef vec part = splat(0)
        cdef index i
        if count == LANES and self.is_bytes:
            return load_bytes(<const uint8_t*>self.source + start) / splat(255)
        if count == LANES:
            return load(<const float*>self.source + start)
        for i in range(count):
            if self.is_bytes:
                (<float*>&part)[i] = (<const uint8_t*>self.source)[start + i] / <float>255
            else:
                (<float*>&part)[i] = (<const float*>self.source)[start + i]
        return part

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef vec[LANES] block
        cdef vec poison = splat(0)
        cdef index item, bundle, start, count, i, across = blocks(self.size, LANES)
        for item in range(first, last):
            bundle, start = item // across, item % across * LANES
            count = min(<index>LANES, self.size - start)
            for i in range(LANES):
                block[i] = self.fetch(min(bundle * LANES + i, self.samples - 1) * self.size + start, count)
            transpose(block)
            for i in range(count):
                self.y[bundle * self.size + start + i] = block[i]
                poison += block[i] * splat(0)
        if lane_sum(poison) != 0:
            self.finite = False


cdef class Transpose(Kernel):
    """y[m][column][row] = x[m][row][column], on floats. It takes results back out of lanes, too."""

    cdef const float* x
    cdef float* y
    cdef index rows, columns

    def __init__(self, x, y, index matrices, index rows, index columns):
        self.x, self.y = floats(x, matrices * rows * columns), floats(y, matrices * rows * columns)
        self.rows, self.columns = rows, columns
        self.items = matrices * blocks(columns, 16)
        self.grain = blocks(STREAM, rows)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef index item, matrix, start, row, column, across = blocks(self.columns, 16)
        for item in range(first, last):
            matrix, start = item // across * self.rows * self.columns, item % across * 16
            row = 0
            while row < self.rows:
                column = start
                while column < min(start + 16, self.columns):
                    self.square(matrix, row, column)
                    column += LANES
                row += LANES

    cdef inline void square(self, index matrix, index row, index column) noexcept nogil:
        cdef const float* x = self.x + matrix + row * self.columns + column
        cdef float* y = self.y + matrix + column * self.rows + row
        cdef vec[LANES] block
        cdef index i, j
        if row + LANES <= self.rows and column + LANES <= self.columns:
            for i in range(LANES):
                block[i] = load(x + i * self.columns)
                prefetch(x + i * self.columns + 16)
            transpose(block)
            for j in range(LANES):
                store(y + j * self.rows, block[j])
                prefetch(y + j * self.rows + 32)
        else:
            for i in range(min(<index>LANES, self.rows - row)):
                for j in range(min(<index>LANES, self.columns - column)):
                    y[j * self.rows + i] = x[i * self.columns + j]
