#include "base.h"

/* From bytes to floats, at `p` to a step. An item is an element. */
KERNEL(dequantize) {
    (void)other_, (void)scratch_;
    for (int i = first; i < last; i++) ((float *)y_)[i] = (float)(((const int8_t *)x_)[i] - l->x_zero) * l->p;
}
