# Functions of two elements, with broadcasting.

cdef enum Operator:
    PLUS, MINUS, TIMES, OVER, LARGER, SMALLER, POWER, PRELU, ABOVE, SAME, KEPT

OPERATORS = dict(
    Add=PLUS, Sub=MINUS, Mul=TIMES, Div=OVER, Max=LARGER, Min=SMALLER, Pow=POWER, PRelu=PRELU,
    Greater=ABOVE, Equal=SAME, Keep=KEPT,
)

cdef struct Operand:  # element i of row r of a bundle is data[bundle * size + rows[r] + i * step]
    const vec* data
    const index* rows
    index step, size


cdef inline vec combine(Operator f, vec a, vec b) noexcept nogil:
    if f == PLUS:
        return a + b
    elif f == MINUS:
        return a - b
    elif f == TIMES:
        return a * b
    elif f == OVER:
        return a / b
    elif f == LARGER:
        return choose(equal(b, b), at_least(a, b), b)
    elif f == SMALLER:
        return choose(equal(b, b), at_most(a, b), b)
    elif f == POWER:
        return power(a, b)
    elif f == ABOVE:
        return keep(greater(a, b), splat(1))
    elif f == SAME:
        return keep(equal(a, b), splat(1))
    elif f == KEPT:
        return keep(~equal(b, splat(0)), a)
    else:
        return choose(greater(a, splat(0)), a, a * b)


cdef inline vec partial(Operator f, vec a, vec b, bint by_b) noexcept nogil:
    """The derivative by `a`, or by `b`. In a tie, max and min give each side half."""
    cdef vec one = splat(1)
    if f == PLUS:
        return one
    elif f == MINUS:
        return -one if by_b else one
    elif f == TIMES:
        return a if by_b else b
    elif f == OVER:
        return -a / (b * b) if by_b else one / b
    elif f == LARGER or f == SMALLER:
        return choose(equal(a, b), splat(0.5), keep(greater(b, a) if by_b == (f == LARGER) else greater(a, b), one))
    elif f == POWER:
        return keep(~equal(a, splat(0)), power(a, b) * log(a)) if by_b else b * power(a, b - one)
    elif f == KEPT:  # only `a` has a gradient, and neither side of a comparison has
        return keep(~equal(b, splat(0)), one)
    else:
        return at_most(a, splat(0)) if by_b else choose(greater(a, splat(0)), one, b)


cdef class Arithmetic(Kernel):
    """y = f(a, b) or, given `dy`, y = dy * df/da or df/db, at the full broadcast size.

    An operand's layout is (start of each row, 0 or 1 along a row, elements in a sample).
    """

    cdef Operand a, b
    cdef const vec* dy
    cdef vec* y
    cdef Operator function
    cdef index rows, length
    cdef bint relu, by_b

    def __init__(self, str function, a, a_layout, b, b_layout, y, index bundles, index length,
                 bint relu=False, dy=None, bint by_b=False):
        self.a, self.b = self.operand(a, a_layout, bundles), self.operand(b, b_layout, bundles)
        self.rows, self.length, self.relu, self.by_b = len(a_layout[0]), length, relu, by_b
        self.items, self.grain = bundles * self.rows * length, STREAM
        self.function, self.y, self.dy = OPERATORS[function], vectors(y, self.items), vectors(dy, self.items, True)

    cdef Operand operand(self, data, layout, index bundles) except *:
        rows, step, size = layout
        return Operand(vectors(data, bundles * size), table(self, rows), step, size)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        if self.function == PLUS:  # the usual functions each get a loop of their own
            self.apply(first, last, PLUS)
        elif self.function == TIMES:
            self.apply(first, last, TIMES)
        else:
            self.apply(first, last, self.function)

    cdef inline void apply(self, index first, index last, const Operator f) noexcept nogil:
        cdef index line, bundle, row, i, start, length = self.length, a_step = self.a.step, b_step = self.b.step
        cdef const vec* a
        cdef const vec* b
        cdef const vec* dy = self.dy
        cdef vec* y
        cdef vec slope, floor = floor_of(self.relu)
        cdef bint by_b = self.by_b
        for line in range(first // length, blocks(last, length)):
            bundle, row, start = line // self.rows, line % self.rows, line * length
            a = self.a.data + bundle * self.a.size + self.a.rows[row]
            b = self.b.data + bundle * self.b.size + self.b.rows[row]
            y = self.y + start
            if dy:
                for i in range(max(0, first - start), min(length, last - start)):
                    slope = dy[start + i]
                    y[i] = keep(~equal(slope, splat(0)), slope * partial(f, a[i * a_step], b[i * b_step], by_b))
            else:
                for i in range(max(0, first - start), min(length, last - start)):
                    y[i] = at_least(combine(f, a[i * a_step], b[i * b_step]), floor)
