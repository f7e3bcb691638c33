#include "base.h"

/* Puts pictures inside larger ones of zeros, at `top` and `left`. An item is a row of the result. */
KERNEL(pad) {
    const size_t pixel = l->channels * sizeof(float), before = l->left * pixel, inner = l->width * pixel;
    const size_t whole = l->out_width * pixel;
    (void)other_, (void)scratch_;
    for (int item = first; item < last; item++) {
        const int image = item / l->out_height, row = item % l->out_height - l->top;
        char *y = (char *)y_ + item * whole;
        if (row < 0 || row >= l->height) {
            memset(y, 0, whole);
            continue;
        }
        memset(y, 0, before);
        memcpy(y + before, (const char *)x_ + (image * l->height + row) * inner, inner);
        memset(y + before + inner, 0, whole - before - inner);
    }
}
