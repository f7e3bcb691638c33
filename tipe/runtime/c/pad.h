#include "base.h"

/* Puts images inside larger ones, at `top` and `left`, among bytes of `x_zero`. A pixel has `inner` bytes.
 * An item is a row of the result. */
KERNEL(pad) {
    const size_t pixel = l->inner, before = l->left * pixel, inner = l->width * pixel;
    const size_t whole = l->out_width * pixel;
    (void)other_, (void)scratch_;
    for (int item = first; item < last; item++) {
        const int image = item / l->out_height, row = item % l->out_height - l->top;
        char *y = (char *)y_ + item * whole;
        if (row < 0 || row >= l->height) {
            memset(y, l->x_zero, whole);
            continue;
        }
        memset(y, l->x_zero, before);
        memcpy(y + before, (const char *)x_ + (image * l->height + row) * inner, inner);
        memset(y + before + inner, l->x_zero, whole - before - inner);
    }
}
