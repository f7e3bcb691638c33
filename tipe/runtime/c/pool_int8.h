#include "int8.h"
#include "window.h"

/* The largest or the mean of each window, with a multiplier and a shift in the table. An item is a pixel. */
KERNEL(pool_int8) {
    (void)other_, (void)scratch_;
    for (int item = first; item < last; item++) {
        const int image = item / l->out_width / l->out_height, largest = l->operation == LARGEST;
        const reach down = reach_down(l, item / l->out_width % l->out_height);
        const reach across = reach_across(l, item % l->out_width);
        const int32_t multiplier = largest ? l->table[0] : l->table[0] / divisor(l, down, across);
        for (int channel = 0; channel < l->channels; channel++) {
            int32_t found = largest ? -256 : 0;
            for (int i = down.first; i < down.last; i++) {
                for (int j = across.first; j < across.last; j++) {
                    const int x = ((const int8_t *)x_)[tap_place(l, image, down, across, i, j) + channel] - l->x_zero;
                    found = largest ? larger(found, x) : found + x;
                }
            }
            ((int8_t *)y_)[(ptrdiff_t)item * l->channels + channel] =
                as_byte(l, rescaled(found, multiplier, l->table[1]));
        }
    }
}
