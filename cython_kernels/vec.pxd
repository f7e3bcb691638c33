# Cython has no vector types, so it is told that `vec` is a double and `bits` an integer.
# It then writes ordinary C operators, which the C compiler applies to every lane.
from libc.stdint cimport uint8_t


cdef extern from "vec.h" nogil:
    ctypedef double vec
    ctypedef unsigned int bits

    enum:
        LANES
        TILE_ROWS
        TILE_COLUMNS
        WIDEST_TILE
        DOT_ROWS
        DOT_COLUMNS
        DEPTH
        MULTIPLIES_PAIRS
    bint VNNI

    vec splat(float x)
    vec lane_numbers()
    vec load(const float* p)
    vec load_bytes(const uint8_t* p)
    void store(float* p, vec v)

    bits as_bits(vec x)
    vec as_vec(bits x)
    bits greater(vec a, vec b)
    bits equal(vec a, vec b)
    vec keep(bits mask, vec x)
    vec choose(bits mask, vec a, vec b)

    vec at_least(vec x, vec low)
    vec at_most(vec x, vec high)
    vec truncated(vec x)
    vec root(vec x)
    float lane_sum(vec x)
    vec neighbours_paired(vec first, vec next)
    vec paired(vec a, vec b)
    vec splat_pair(const float* p)
    vec sum_as_floats(vec sum)
    vec rounded_pair(vec low, vec high, vec scale)
    vec add_pair_products(vec sum, vec a, vec b, bint vnni)
    vec reordered(vec x, bits order)
    void transpose(vec* v)
    void prefetch "__builtin_prefetch"(const void* p)

    # Not a call: it unrolls the `while` loop that follows it. The // hides the brackets that Cython adds.
    void unroll "_Pragma(\"GCC unroll 4\") //"()
