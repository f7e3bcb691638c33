#include "vector.h"
#include "window.h"

/* The largest or the mean of each window, as `operation` says. An item is a row of the result. */
KERNEL(pool) {
    const layer own = *l, *const s = &own; /* which no store can change, so that its fields stay in registers */
    const int largest = s->operation == LARGEST;
    (void)other_, (void)scratch_;
    for (int item = first; item < last; item++) {
        const reach down = reach_down(s, item % s->out_height);
        const int image = item / s->out_height;
        for (int column = 0; column < s->out_width; column++) {
            const reach across = reach_across(s, column);
            const float share = largest ? 1 : 1.0f / (float)divisor(s, down, across);
            float *y = (float *)y_ + ((ptrdiff_t)item * s->out_width + column) * s->channels;
            for (int channel = 0; channel < s->channels; channel += LANES) {
                vec found = splat(largest ? -INFINITY : 0);
                long_sum total = {splat(0), splat(0)};
                for (int i = down.first; i < down.last; i++) {
                    for (int j = across.first; j < across.last; j++) {
                        const vec x = load((const float *)x_ + tap_place(s, image, down, across, i, j) + channel);
                        found = largest ? most(found, x) : found + x;
                        if (!largest && j % LONGEST_PART == LONGEST_PART - 1) found = carry(&total, found);
                    }
                }
                store(y + channel, clamp((total.sum + found) * share, s->low, s->high), s->channels - channel);
            }
        }
    }
}
