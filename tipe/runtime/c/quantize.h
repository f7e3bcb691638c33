#include "int8.h"

/* From floats to bytes, at `p` steps to 1. An item is an element. */
KERNEL(quantize) {
    (void)other_, (void)scratch_;
    for (int i = first; i < last; i++) {
        const float steps = ((const float *)x_)[i] * l->p, bounded = steps > 256 ? 256 : steps > -256 ? steps : -256;
        ((int8_t *)y_)[i] = as_byte(l, (int32_t)(bounded + 512.5f) - 512);
    }
}
