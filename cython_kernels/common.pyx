# What all families share: pointers from arrays, offset tables, and counter-based random numbers.

from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBuffer_Release, PyObject_GetBuffer
from libc cimport math
from libc.stdint cimport uint8_t, uint32_t, uint64_t  # no-cython-lint
from libc.string cimport memcpy, memset  # no-cython-lint

from tipe._pool cimport Kernel, index
from vec cimport *

import numpy as np

lanes = LANES

cdef enum:
    STREAM = 1024  # vectors that make a pass over memory worth another thread


cdef void* address(array) except? NULL:
    """The data of a contiguous array that the caller keeps alive, or NULL for None."""
    cdef Py_buffer view
    if array is None:
        return NULL
    PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS)
    cdef void* data = view.buf
    PyBuffer_Release(&view)
    return data


cdef vec* vectors(array) except? NULL:
    return <vec*>address(array)


cdef float* floats(array) except? NULL:
    return <float*>address(array)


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


cdef inline vec floor_of(bint relu) noexcept nogil:
    """The lower bound with which a kernel applies a fused ReLU, or none."""
    return splat(0 if relu else -math.INFINITY)


cdef inline bits live_lanes(index samples, index group) noexcept nogil:
    """The lanes of a group that hold a sample of the batch."""
    return greater(splat(samples - group * LANES), lane_numbers())


cdef struct Clock:
    uint64_t seed, step, first_sample


cdef inline uint64_t scramble(uint64_t x) noexcept nogil:
    """One step of SplitMix64."""
    x += 0x9e3779b97f4a7c15ULL
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL
    return x ^ (x >> 31)


cdef inline uint64_t random_key(const Clock* clock, uint64_t stream, index sample) noexcept nogil:
    """Random bits that depend on the seed, the step, the sample and who asks, and on nothing else."""
    return scramble(scramble(scramble(scramble(clock.seed) + clock.step) + stream) + clock.first_sample + sample)
