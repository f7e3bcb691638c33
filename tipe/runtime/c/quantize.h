#include "int8.h"

/* From floats to bytes, after any product with each image's gates in `other_`, and with the `gains`.
 * An item is a row of `length`, of which an image has `rows`. */
KERNEL(quantize) {
    const int length = l->length, zero = l->y_zero;
    const float *gains = l->gains;
    (void)scratch_;
    for (int row = first; row < last; row++) {
        const float *x = (const float *)x_ + (ptrdiff_t)row * length;
        const float *gates = other_ ? (const float *)other_ + row / l->rows * length : NULL;
        for (int i = 0; i < length; i += LANES) {
            const vec gated = gates ? load(x + i) * load(gates + i) : load(x + i);
            store_bytes((uint8_t *)y_ + (ptrdiff_t)row * length + i, gains ? gated * load(gains + i) : gated, zero, length - i);
        }
    }
}
