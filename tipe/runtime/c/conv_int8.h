#include "int8.h"
#include "window.h"

/* Any convolution or dense layer. The weights are [output][row][column][input], and the table has a bias, a
 * multiplier and a shift for each output. An item is a pixel of the result. */
KERNEL(conv_int8) {
    const int inputs = l->channels / l->groups, outputs = l->outputs / l->groups, zero = l->x_zero;
    const int taps = l->kernel_height * l->kernel_width;
    (void)other_, (void)scratch_;
    for (int item = first; item < last; item++) {
        const int image = item / l->out_width / l->out_height;
        const reach down = reach_down(l, item / l->out_width % l->out_height);
        const reach across = reach_across(l, item % l->out_width);
        for (int output = 0; output < l->outputs; output++) {
            const int32_t *numbers = l->table + 3 * output;
            int32_t sum = numbers[0];
            for (int i = down.first; i < down.last; i++) {
                for (int j = across.first; j < across.last; j++) {
                    const int8_t *x =
                        (const int8_t *)x_ + tap_place(l, image, down, across, i, j) + output / outputs * inputs;
                    const int8_t *w =
                        (const int8_t *)l->weights + ((ptrdiff_t)output * taps + i * l->kernel_width + j) * inputs;
                    for (int k = 0; k < inputs; k++) sum += (x[k] - zero) * w[k];
                }
            }
            ((int8_t *)y_)[(ptrdiff_t)item * l->outputs + output] = as_byte(l, rescaled(sum, numbers[1], numbers[2]));
        }
    }
}
