#include "vector.h"

/* y[row][i] = `p` times the sum of x[row][k][i], over `length` values of k. An item is a block of `inner` in a row. */
KERNEL(reduce) {
    const int across = blocks(l->inner, BLOCK);
    const ptrdiff_t inner = l->inner;
    (void)other_, (void)scratch_;
    for (int item = first; item < last; item++) {
        const int row = item / across, start = item % across * BLOCK;
        for (int i = start; i < smaller(start + BLOCK, l->inner); i += LANES) {
            const float *x = (const float *)x_ + row * inner * l->length + i;
            long_sum total = {splat(0), splat(0)};
            for (int from = 0; from < l->length; from += LONGEST_PART) {
                vec part = splat(0);
                for (int k = from; k < smaller(from + LONGEST_PART, l->length); k++) part += load(x + k * inner);
                carry(&total, part);
            }
            store((float *)y_ + row * inner + i, total.sum * l->p, l->inner - i);
        }
    }
}
