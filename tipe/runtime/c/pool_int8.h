#include "window.h"

/* The largest byte of each window. An item is a pixel of the result. */
KERNEL(pool_int8) {
    const int channels = l->channels;
    (void)other_, (void)scratch_;
    for (int item = first; item < last; item++) {
        const reach down = reach_down(l, item / l->out_width % l->out_height);
        const reach across = reach_across(l, item % l->out_width);
        uint8_t *restrict y = (uint8_t *)y_ + (ptrdiff_t)item * channels;
        memset(y, 0, channels);
        for (int i = down.first; i < down.last; i++) {
            for (int j = across.first; j < across.last; j++) {
                const uint8_t *x = (const uint8_t *)x_ + tap_place(l, item / l->out_width / l->out_height, down, across, i, j);
                for (int channel = 0; channel < channels; channel++) y[channel] = x[channel] > y[channel] ? x[channel] : y[channel];
            }
        }
    }
}
