#include "int8.h"
#include "operations.h"

/* A product or a sum. The table has a multiplier and a shift and, for a sum, each operand's weight.
 * An item is a row. */
KERNEL(arithmetic_int8) {
    (void)scratch_;
    for (int row = first; row < last; row++) {
        const int8_t *x = (const int8_t *)x_ + x_start(l, row), *other = (const int8_t *)other_ + other_start(l, row);
        int8_t *y = (int8_t *)y_ + (ptrdiff_t)row * l->length;
        for (int i = 0; i < l->length; i++) {
            const int32_t a = x[i * l->x_step] - l->x_zero, b = other[i * l->other_step] - l->other_zero;
            const int32_t sum = l->operation == MUL ? a * b : a * l->table[2] + b * l->table[3];
            y[i] = as_byte(l, rescaled(sum, l->table[0], l->table[1]));
        }
    }
}
