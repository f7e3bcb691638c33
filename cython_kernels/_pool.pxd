from libc.stdint cimport uint64_t

ctypedef Py_ssize_t index


cdef class Kernel:
    cdef readonly index items    # independent pieces of work
    cdef readonly index grain    # the fewest items worth handing to a thread
    cdef readonly index scratch  # bytes of private memory that `run` needs
    cdef list tables             # arrays that the kernel points into

    cdef void run(self, index first, index last, void* scratch) noexcept nogil


cdef class Clock:
    cdef public uint64_t seed, step, first_sample


cdef class Pace:
    cdef public double rate, gradient_scale, step
