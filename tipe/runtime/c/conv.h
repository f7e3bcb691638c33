#include "functions.h"
#include "product.h"

/* A convolution of pictures that are padded already, or a dense layer on one pixel; `other_` is added, if given.
 * An item is `span` pixels by CHUNK outputs of one group. Items go `by_channel` if the weights outweigh the input. */
KERNEL(conv) {
    const int inputs = l->channels / l->groups, outputs = l->outputs / l->groups, chunks = blocks(outputs, CHUNK);
    const int plane = l->out_height * l->out_width, pixels = l->images * plane, spans = blocks(pixels, l->span);
    const int joined = l->groups == 1 && l->dilation_x == 1; /* whether a row of the window is one run of floats */
    const ptrdiff_t row = (ptrdiff_t)l->width * l->channels, depth = l->kernel_height * l->kernel_width * inputs;
    const float *x[MOST_SPAN];
    product m = {NULL, NULL, l->kernel_height, joined ? 1 : l->kernel_width, joined ? l->kernel_width * inputs : inputs,
                 l->dilation_y * row, l->dilation_x * l->channels, l->outputs, l->low, l->high};
    (void)scratch_;
    for (int item = first; item < last; item++) {
        const int part = l->by_channel ? item / spans : item % (l->groups * chunks);
        const int start = (l->by_channel ? item % spans : item / (l->groups * chunks)) * l->span;
        const int group = part / chunks, output = part % chunks * CHUNK, count = smaller(l->span, pixels - start);
        const ptrdiff_t packed = group * blocks(outputs, BLOCK) * BLOCK + output;
        const ptrdiff_t place = (ptrdiff_t)start * l->outputs + group * outputs + output;
        int image = start / plane, down = start % plane / l->out_width, across = start % l->out_width;
        for (int i = 0; i < count; i++) {
            x[i] = (const float *)x_ + (image * l->height + down * l->stride_y) * row +
                   across * l->stride_x * l->channels + group * inputs;
            if (++across == l->out_width) across = 0, down++;
            if (down == l->out_height) down = 0, image++;
        }
        m.weights = (const float *)l->weights + packed * depth, m.bias = l->bias + packed;
        multiply(&m, x, count, smaller(CHUNK, outputs - output), other_ ? (const float *)other_ + place : NULL,
                 (float *)y_ + place);
        finish(l, (float *)y_ + place, count, smaller(CHUNK, outputs - output), l->outputs);
    }
}
