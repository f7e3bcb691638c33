# What every convolution, and BatchNorm, does last: add a residual, and apply any activation.
#
# A ReLU is a `floor` under the sums as they are stored. The rest is done to a stretch of results just after
# they are written, while they are in the cache.

cdef struct Epilogue:
    const vec* residual  # laid out as the results, or NULL
    Function function    # a CLIP between infinities, if there is none
    float p, q
    float floor          # a lone ReLU's, or else minus infinity
    bint is_floor        # whether that is all


cdef Epilogue epilogue(residual, function, index count) except *:
    """For `count` results. `function` is (name, p, q) or None."""
    name, p, q = function or ("Clip", -math.INFINITY, math.INFINITY)
    if name == "Relu":
        name, p, q = "Clip", 0, math.INFINITY
    is_floor = residual is None and name == "Clip" and q == math.INFINITY
    return Epilogue(vectors(residual, count, True), FUNCTIONS[name], p, q, p if is_floor else -math.INFINITY, is_floor)


cdef inline void finish_as(Epilogue e, vec* y, index first, index last, const Function f) noexcept nogil:
    cdef index i
    for i in range(first, last):
        y[i] = evaluate(f, y[i] + e.residual[i] if e.residual else y[i], splat(e.p), splat(e.q))


cdef void finish(Epilogue e, vec* y, index first, index last) noexcept nogil:
    """The usual functions each get a loop of their own."""
    if e.function == CLIP:
        finish_as(e, y, first, last, CLIP)
    elif e.function == SILU:
        finish_as(e, y, first, last, SILU)
    elif e.function == GELU:
        finish_as(e, y, first, last, GELU)
    elif e.function == HARD_SWISH:
        finish_as(e, y, first, last, HARD_SWISH)
    else:
        finish_as(e, y, first, last, e.function)
