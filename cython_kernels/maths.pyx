# Transcendental functions of a `vec`, good to a few units in the last place of a float32.


cdef inline vec magnitude(vec x) noexcept nogil:
    return as_vec(as_bits(x) & 0x7fffffffU)


cdef inline vec with_sign(vec size, vec sign) noexcept nogil:
    return as_vec(as_bits(size) | (as_bits(sign) & 0x80000000U))


cdef inline vec expm1_near_zero(vec x) noexcept nogil:
    """exp(x) - 1 by its Taylor series, for |x| <= log(2) / 2."""
    cdef vec tail = splat(1.0 / 120) + x * (splat(1.0 / 720) + x * splat(1.0 / 5040))
    return x + x * x * (splat(0.5) + x * (splat(1.0 / 6) + x * (splat(1.0 / 24) + x * tail)))


cdef inline vec exp(vec x) noexcept nogil:
    """2**n * exp(r), for x = n * log(2) + r."""
    cdef vec bounded = at_most(at_least(x, splat(-88)), splat(89))
    # Adding 1.5 * 2**23 rounds to a whole number and leaves it in the low bits.
    cdef vec shifted = bounded * splat(math.M_LOG2E) + splat(12582912)
    cdef vec n = shifted - splat(12582912)
    cdef vec r = bounded - n * splat(0.693359375) + n * splat(2.12194440e-4)
    # Half of 2**n, since 2**128 itself has no float32.
    cdef vec half_power = keep(greater(n, splat(-126)), as_vec((as_bits(shifted) + 126U) << 23))
    return (splat(2) + splat(2) * expm1_near_zero(r)) * half_power


cdef inline vec expm1(vec x) noexcept nogil:
    return choose(greater(splat(0.34), magnitude(x)), expm1_near_zero(x), exp(x) - splat(1))


cdef inline vec power_of_two(vec x) noexcept nogil:
    """For x from -127, which gives 0, to 128, which gives infinity.

    Its time is that of its longest chain of steps, so the polynomial is summed in pairs of terms (Estrin's scheme).
    """
    cdef vec shifted = x + splat(12582912 + 127), r = x - (shifted - splat(12582912 + 127)), square = r * r
    cdef vec tail = splat(0.2402212) + r * splat(0.055507133) + square * (splat(0.0096755493) + r * splat(0.0013276495))
    return (splat(1) + r * splat(0.69314697) + square * tail) * as_vec(as_bits(shifted) << 23)


cdef inline vec gated(vec value, vec x) noexcept nogil:
    """value * sigmoid(x)"""
    return value / (splat(1) + power_of_two(at_most(at_least(x * splat(-math.M_LOG2E), splat(-127)), splat(128))))


cdef inline vec sigmoid(vec x) noexcept nogil:
    return gated(splat(1), x)


cdef inline vec tanh(vec x) noexcept nogil:
    cdef vec e = expm1(splat(-2) * magnitude(x))
    return with_sign(magnitude(e / (e + splat(2))), x)


cdef inline vec erf(vec x) noexcept nogil:
    """Abramowitz and Stegun's 7.1.26, and the Taylor series where that would cancel."""
    cdef vec s = x * x
    cdef vec t = splat(1) / (splat(1) + splat(0.3275911) * magnitude(x))
    cdef vec far = splat(1.421413741) + t * (splat(-1.453152027) + t * splat(1.061405429))
    far = splat(1) - exp(-s) * t * (splat(0.254829592) + t * (splat(-0.284496736) + t * far))
    cdef vec near = splat(0.1) + s * (splat(-1.0 / 42) + s * (splat(1.0 / 216) + s * splat(-1.0 / 1320)))
    near = x * splat(math.M_2_SQRTPI) * (splat(1) + s * (splat(-1.0 / 3) + s * near))
    return choose(greater(splat(0.25), s), near, with_sign(far, x))


cdef inline vec normal_tail(vec x) noexcept nogil:
    """The normal distribution's mass above x, from 0 to 6. Its logarithm is a polynomial, fitted to within 1e-7."""
    cdef vec tail = splat(-0.00049468357) + x * (splat(-3.2484633e-05) + x * splat(6.1198094e-06))
    tail = splat(-0.45912032) + x * (splat(-0.052784632) + x * (splat(0.007508228) + x * tail))
    return power_of_two(splat(-1) + x * (splat(-1.151115) + x * tail))


cdef inline vec twice_atanh(vec s) noexcept nogil:
    """log((1 + s) / (1 - s)) by its Taylor series, for |s| <= 1/3."""
    cdef vec square = s * s
    cdef vec tail = splat(2.0 / 9) + square * (splat(2.0 / 11) + square * (splat(2.0 / 13) + square * splat(2.0 / 15)))
    tail = splat(2.0 / 3) + square * (splat(2.0 / 5) + square * (splat(2.0 / 7) + square * tail))
    return s * (splat(2) + square * tail)


cdef inline vec log(vec x) noexcept nogil:
    """n * log(2) + log(m), for x = 2**n * m with m from 1 / sqrt(2) to sqrt(2)."""
    cdef bits moved = as_bits(x) + (0x3f800000U - 0x3f3504f3U)  # 0x3f3504f3 is 1 / sqrt(2)
    cdef vec m = as_vec((moved & 0x007fffffU) + 0x3f3504f3U)
    # The exponent's bits become the low bits of 2**23, from which that and the exponent's bias are then taken.
    cdef vec n = as_vec(moved >> 23 | 0x4b000000U) - splat(8388608 + 127)
    cdef vec result = n * splat(0.693359375) + (twice_atanh((m - splat(1)) / (m + splat(1))) - n * splat(2.12194440e-4))
    result = choose(greater(splat(math.INFINITY), x), result, x)
    return choose(greater(x, splat(0)), result, choose(equal(x, splat(0)), splat(-math.INFINITY), splat(math.NAN)))


cdef inline vec softplus(vec x) noexcept nogil:
    cdef vec small = exp(-magnitude(x))
    return at_least(x, splat(0)) + twice_atanh(small / (small + splat(2)))


cdef inline vec sine(vec x) noexcept nogil:
    """By its Taylor series, for |x| <= pi / 2."""
    cdef vec square = x * x
    cdef vec tail = splat(-1.0 / 5040) + square * (splat(1.0 / 362880) + square * splat(-1.0 / 39916800))
    return x + x * square * (splat(-1.0 / 6) + square * (splat(1.0 / 120) + square * tail))


# These are rare in a network, so libm does them a lane at a time.

cdef vec each_lane(float (*function)(float) noexcept nogil, vec x) noexcept nogil:
    cdef int lane
    for lane in range(LANES):
        (<float*>&x)[lane] = function((<float*>&x)[lane])
    return x


cdef vec power(vec x, vec exponent) noexcept nogil:
    cdef int lane
    for lane in range(LANES):
        (<float*>&x)[lane] = math.powf((<float*>&x)[lane], (<float*>&exponent)[lane])
    return x
