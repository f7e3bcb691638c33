# Functions of one element, and dropout. `p` and `q` are a function's settings, such as a slope.

cdef enum Function:
    RELU, LEAKY_RELU, CLIP, ELU, TANH, SIGMOID, SILU, GELU, GELU_TANH, HARD_SIGMOID, HARD_SWISH
    SOFTPLUS, NEG, ABS, EXP, LOG, SQRT, RECIPROCAL, ROUND, NARROW, ERF, QUANTIZE

FUNCTIONS = dict(
    Relu=RELU, LeakyRelu=LEAKY_RELU, Clip=CLIP, Elu=ELU, Tanh=TANH, Sigmoid=SIGMOID, Silu=SILU, Gelu=GELU,
    GeluTanh=GELU_TANH, HardSigmoid=HARD_SIGMOID, HardSwish=HARD_SWISH, Softplus=SOFTPLUS, Neg=NEG, Abs=ABS,
    Exp=EXP, Log=LOG, Sqrt=SQRT, Reciprocal=RECIPROCAL, Round=ROUND, Narrow=NARROW, Erf=ERF, Quantize=QUANTIZE,
)


cdef inline vec unit_ramp(vec x) noexcept nogil:
    return at_most(at_least(x, splat(0)), splat(1))


cdef inline bits between(vec x, vec low, vec high) noexcept nogil:
    return greater(x, low) & greater(high, x)


cdef inline vec gelu(vec x) noexcept nogil:
    cdef vec size = at_most(magnitude(x), splat(6))
    return at_least(x, splat(0)) - size * normal_tail(size)


cdef inline vec gelu_gate(vec x) noexcept nogil:
    """The tanh form's approximation of the normal distribution function."""
    return sigmoid(x * (splat(1.5957691216) + splat(0.0713548163) * x * x))


cdef inline vec narrowed(vec x, vec p, vec largest) noexcept nogil:
    """Adding `p` times x's power of two rounds away the bits that a narrower float lacks."""
    cdef vec size = at_most(at_least(magnitude(x), splat(4) / largest), splat(1e30))
    cdef vec shift = p * as_vec(as_bits(size) & 0x7f800000U)
    x = x + shift - shift
    return choose(greater(magnitude(x), largest), x * splat(math.INFINITY), x)


cdef inline vec evaluate(Function f, vec x, vec p, vec q) noexcept nogil:
    if f == RELU:
        return at_least(x, splat(0))
    elif f == LEAKY_RELU:
        return choose(greater(x, splat(0)), x, p * x)
    elif f == CLIP:
        return at_most(at_least(x, p), q)
    elif f == ELU:
        return choose(greater(x, splat(0)), x, p * expm1(x))
    elif f == TANH:
        return tanh(x)
    elif f == SIGMOID:
        return sigmoid(x)
    elif f == SILU:
        return gated(x, x)
    elif f == GELU:
        return gelu(x)
    elif f == GELU_TANH:
        return x * gelu_gate(x)
    elif f == HARD_SIGMOID:
        return unit_ramp(p * x + q)
    elif f == HARD_SWISH:
        return x * unit_ramp(x * splat(1.0 / 6) + splat(0.5))
    elif f == SOFTPLUS:
        return softplus(x)
    elif f == NEG:
        return -x
    elif f == ABS:
        return magnitude(x)
    elif f == EXP:
        return exp(x)
    elif f == LOG:
        return log(x)
    elif f == SQRT:
        return root(x)
    elif f == RECIPROCAL:
        return splat(1) / x
    elif f == ROUND:
        return each_lane(math.rintf, x)
    elif f == NARROW:
        return narrowed(x, p, q)
    elif f == QUANTIZE:
        return at_most(at_least(x, p), q) + splat(12582912) - splat(12582912)
    else:
        return erf(x)


cdef inline vec derivative(Function f, vec x, vec p, vec q) noexcept nogil:
    cdef vec y, one = splat(1), zero = splat(0)
    if f == RELU:
        return keep(greater(x, zero), one)
    elif f == LEAKY_RELU:
        return choose(greater(x, zero), one, p)
    elif f == CLIP or f == QUANTIZE:
        return keep(between(x, p, q), one)
    elif f == ELU:
        return choose(greater(x, zero), one, p * exp(x))
    elif f == TANH:
        y = tanh(x)
        return one - y * y
    elif f == SIGMOID:
        y = sigmoid(x)
        return y * (one - y)
    elif f == SILU:
        y = sigmoid(x)
        return y * (one + x * (one - y))
    elif f == GELU:
        y = at_most(magnitude(x), splat(6))
        y = normal_tail(y) - y * splat(0.39894228) * power_of_two(y * y * splat(-0.5 * math.M_LOG2E))
        return choose(greater(x, zero), one - y, y)
    elif f == GELU_TANH:
        y = gelu_gate(x)
        return y + x * y * (one - y) * (splat(1.5957691216) + splat(3 * 0.0713548163) * x * x)
    elif f == HARD_SIGMOID:
        return keep(between(p * x + q, zero, one), p)
    elif f == HARD_SWISH:
        return choose(greater(splat(3), x), keep(greater(x, splat(-3)), x * splat(1.0 / 3) + splat(0.5)), one)
    elif f == SOFTPLUS:
        return sigmoid(x)
    elif f == NEG:
        return -one
    elif f == ABS:
        return keep(greater(magnitude(x), zero), with_sign(one, x))
    elif f == EXP:
        return exp(x)
    elif f == LOG:
        return one / x
    elif f == SQRT:
        return splat(0.5) / root(x)
    elif f == RECIPROCAL:
        return -one / (x * x)
    elif f == ROUND or f == NARROW:
        return one
    else:
        return splat(math.M_2_SQRTPI) * exp(-x * x)


cdef inline vec chain_rule(Function f, vec dy, vec x, vec p, vec q) noexcept nogil:
    """A zero gradient, as in an idle lane, stays zero even where the slope is infinite."""
    if f == CLIP:
        return keep(between(x, p, q), dy)
    return keep(~equal(dy, splat(0)), dy * derivative(f, x, p, q))


cdef class Activation(Kernel):
    """y = f(x) or, given `dy`, y = dy * f'(x)."""

    cdef const vec* x
    cdef const vec* dy
    cdef vec* y
    cdef Function function
    cdef float p, q

    def __init__(self, str function, x, y, index count, float p=0, float q=0, dy=None):
        self.function, self.p, self.q = FUNCTIONS[function], p, q
        self.x, self.y, self.dy = vectors(x, count), vectors(y, count), vectors(dy, count, True)
        self.items, self.grain = count, STREAM

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        if self.function == GELU:  # the usual functions each get a loop of their own
            self.apply(first, last, GELU)
        elif self.function == SILU:
            self.apply(first, last, SILU)
        else:
            self.apply(first, last, self.function)

    cdef inline void apply(self, index first, index last, const Function f) noexcept nogil:
        cdef const vec* x = self.x
        cdef const vec* dy = self.dy
        cdef vec* y = self.y
        cdef vec p = splat(self.p), q = splat(self.q)
        cdef index i
        if dy:
            for i in range(first, last):
                y[i] = chain_rule(f, dy[i], x[i], p, q)
        else:
            for i in range(first, last):
                y[i] = evaluate(f, x[i], p, q)
