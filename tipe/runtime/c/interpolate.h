#include "vector.h"

/* Linear interpolation along one axis, from `length` places to `rows`. Place i lies `bias[i]` of the way from
 * `table[i]` to the next. An item is the `inner` elements at one place. */
KERNEL(interpolate) {
    const ptrdiff_t inner = l->inner;
    (void)other_, (void)scratch_;
    for (int item = first; item < last; item++) {
        const int place = item % l->rows, low = l->table[place];
        const float *x = (const float *)x_ + ((ptrdiff_t)(item / l->rows) * l->length + low) * inner;
        const float *next = low + 1 < l->length ? x + inner : x, share = l->bias[place];
        for (int i = 0; i < l->inner; i += LANES)
            store((float *)y_ + item * inner + i, (1 - share) * load(x + i) + share * load(next + i), l->inner - i);
    }
}
