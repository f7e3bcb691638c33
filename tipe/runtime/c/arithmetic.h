#include "functions.h"
#include "operations.h"

#define EACH_PAIR(result)                                                                 \
    for (int i = 0; i < count; i += LANES) {                                              \
        const vec a = x_step ? load(x + i) : splat(*x), b = other_step ? load(other + i) : splat(*other); \
        store(y + i, clamp((result), low, high), count - i);                              \
    }                                                                                     \
    break

/* 1, or 0 for NaN. */
INLINE vec is_number(vec x) { return if_above(x, splat(0), splat(1), if_above(splat(1), x, splat(1), splat(0))); }

/* An item is `span` elements of a row of `length`. */
KERNEL(arithmetic) {
    const int spans = blocks(l->length, l->span), x_step = l->x_step, other_step = l->other_step;
    const float low = l->low, high = l->high;
    (void)scratch_;
    for (int item = first; item < last; item++) {
        const int row = item / spans, start = item % spans * l->span, count = smaller(l->span, l->length - start);
        const float *x = (const float *)x_ + x_start(l, row) + start * x_step;
        const float *other = (const float *)other_ + other_start(l, row) + start * other_step;
        float *y = (float *)y_ + (ptrdiff_t)row * l->length + start;
        switch (l->operation) {
        case ADD: EACH_PAIR(a + b);
        case SUB: EACH_PAIR(a - b);
        case MUL: EACH_PAIR(a * b);
        case DIV: EACH_PAIR(a / b);
        case MAX: EACH_PAIR(if_above(b, a, b, a));
        case MIN: EACH_PAIR(if_above(a, b, b, a));
        case P_RELU: EACH_PAIR(if_above(a, splat(0), a, a * b));
        case GREATER: EACH_PAIR(if_above(a, b, splat(1), splat(0)));
        case EQUAL: EACH_PAIR(if_above(a, b, splat(0), if_above(b, a, splat(0), is_number(a) * is_number(b))));
        case KEEP: EACH_PAIR(if_above(b, splat(0), a, if_above(splat(0), b, a, splat(0))));
        default:
            for (int i = 0; i < count; i++) {
                const float power = powf(x[i * x_step], other[i * other_step]);
                y[i] = power < low ? low : power > high ? high : power;
            }
        }
        finish(l, y, 1, count, count);
    }
}
