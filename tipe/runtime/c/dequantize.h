#include "base.h"

/* From bytes to the whole numbers that they stand for, as floats. An item is an element. */
KERNEL(dequantize) {
    const int zero = l->x_zero;
    (void)other_, (void)scratch_;
    for (int i = first; i < last; i++) ((float *)y_)[i] = (float)(((const uint8_t *)x_)[i] - zero);
}
