#include "vector.h"

/* Products of two activations, of `rows` by `inner` and `inner` by `length`. An item is a row of a result. */
KERNEL(matmul) {
    const ptrdiff_t inner = l->inner, length = l->length;
    (void)scratch_;
    for (int item = first; item < last; item++) {
        const float *a = (const float *)x_ + item * inner, *b = (const float *)other_ + item / l->rows * inner * length;
        for (int i = 0; i < length; i += LANES) {
            vec total = splat(0);
            for (int k = 0; k < inner; k++) total += a[k] * load(b + k * length + i);
            store((float *)y_ + item * length + i, total, l->length - i);
        }
    }
}
