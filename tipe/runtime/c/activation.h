#include "functions.h"

/* A function of each of `length` elements. An item is `span` of them. */
KERNEL(activation) {
    const ptrdiff_t start = (ptrdiff_t)first * l->span;
    (void)other_, (void)scratch_;
    apply(l, (const float *)x_ + start, (float *)y_ + start, 1, smaller(last * l->span, l->length) - (int)start, 0);
}
