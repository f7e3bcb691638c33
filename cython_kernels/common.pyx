# What all families share: pointers from arrays, offset tables, and counter-based random numbers.

from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBuffer_Release, PyObject_GetBuffer
from libc cimport math
from libc.stdint cimport uint8_t, uint32_t, uint64_t  # no-cython-lint
from libc.string cimport memcpy, memset  # no-cython-lint

from tipe._pool cimport Clock, Kernel, Pace, index  # no-cython-lint
from vec cimport *

import numpy as np

# What Python needs to know in order to cut up the work. Blocks that are multiples of a tile waste none of it.
lanes, tile_rows, tile_columns = LANES, TILE_ROWS, WIDEST_TILE

cdef enum:
    STREAM = 1024  # vectors that make a pass over memory worth another thread


cdef void* address(array) except? NULL:
    """The data of a contiguous array that the caller keeps alive."""
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS)
    cdef void* data = view.buf
    PyBuffer_Release(&view)
    return data


cdef float* floats(buffer, index count, bint optional=False) except? NULL:
    """The data of a buffer that must hold `count` floats.

    While a call is being recorded, an arena's buffer has only a size, `floats`. That is checked, and gives NULL.
    """
    if buffer is None and optional:
        return NULL
    is_array = isinstance(buffer, np.ndarray)
    if not (buffer.dtype == np.float32 if is_array else hasattr(buffer, "floats")):
        raise TypeError(f"expected a buffer of float32, found {buffer!r}")
    size = buffer.size if is_array else buffer.floats
    if size < count:
        raise ValueError(f"expected a buffer of {count} floats, found one of {size}")
    return <float*>address(buffer) if is_array else NULL


cdef vec* vectors(buffer, index count, bint optional=False) except? NULL:
    return <vec*>floats(buffer, count * LANES, optional)


cdef index reach(entries) except -1:
    """One more than the largest entry of a table."""
    return np.max(entries, initial=-1) + 1


cdef const index* table(Kernel owner, entries, index scale=1) except? NULL:
    """A copy of `entries * scale` that lives as long as `owner`."""
    owner.tables.append(np.ascontiguousarray(entries, dtype=np.intp) * scale)
    return <const index*>address(owner.tables[len(owner.tables) - 1])


cdef const index* offsets(Kernel owner, entries) except? NULL:
    """A table for `at`. It counts bytes, so that a look-up needs no multiplication."""
    return table(owner, entries, sizeof(vec))


cdef inline vec* at(const vec* data, index offset) noexcept nogil:
    return <vec*>(<char*>data + offset)


cdef inline index blocks(index count, index size) noexcept nogil:
    return (count + size - 1) // size


cdef inline void clear(vec* data, index count) noexcept nogil:
    memset(data, 0, count * sizeof(vec))


cdef struct Total:  # Kahan's: `excess` is what rounding has added to `sum`
    vec sum, excess

cdef enum:
    RUN = 256  # terms that are added plainly, before their sum is carried into a Total


cdef inline Total nothing() noexcept nogil:
    return Total(splat(0), splat(0))


cdef inline vec carry(Total* total, vec part) noexcept nogil:
    """Add a part of a long sum, so that its error does not grow with its length. Returns the next part's start."""
    cdef vec term = part - total.excess, rounded = total.sum + term, excess = (rounded - total.sum) - term
    total.sum, total.excess = rounded, keep(equal(excess - excess, splat(0)), excess)  # none beside an infinity
    return splat(0)


cdef inline vec floor_of(bint relu) noexcept nogil:
    """The lower bound with which a kernel applies a fused ReLU, or none."""
    return splat(0 if relu else -math.INFINITY)


cdef inline bits live_lanes(index samples, index bundle) noexcept nogil:
    """The lanes of a bundle that hold a sample of the batch."""
    return greater(splat(samples - bundle * LANES), lane_numbers())


cdef inline uint64_t scramble(uint64_t x) noexcept nogil:
    """One step of SplitMix64."""
    x += 0x9e3779b97f4a7c15ULL
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL
    return x ^ (x >> 31)


cdef inline uint64_t random_key(Clock clock, uint64_t stream, index sample) noexcept nogil:
    """Random bits that depend on the seed, the step, the sample and who asks, and on nothing else."""
    return scramble(scramble(scramble(scramble(clock.seed) + clock.step) + stream) + clock.first_sample + sample)
