#pragma once
#include "base.h"

/* In 8 bits, a value is a scale times the difference between a byte and its tensor's zero. Sums have 32 bits, and are
 * brought to the result's scale by a `multiplier` and a right `shift`. A ReLU is a matter of the `lowest`
 * and `highest` byte. */
INLINE int64_t rescaled(int32_t sum, int32_t multiplier, int32_t shift) {
    return ((int64_t)sum * multiplier + ((int64_t)1 << (shift - 1))) >> shift;
}

INLINE int8_t as_byte(const layer *l, int64_t value) {
    value += l->y_zero;
    return (int8_t)(value < l->lowest ? l->lowest : value > l->highest ? l->highest : value);
}
