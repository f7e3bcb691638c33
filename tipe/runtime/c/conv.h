#include "functions.h"
#include "product.h"

/* A convolution of images that are padded already, or a dense layer on one pixel; `other_` is added, if given. */
KERNEL(conv) {
    const int inputs = l->channels / l->groups, padded = blocks(l->outputs / l->groups, BLOCK) * BLOCK;
    const float *x[MOST_SPAN];
    product m = {NULL, NULL, runs_of(l), l->outputs, l->low, l->high};
    (void)scratch_;
    for (int item = first; item < last; item++) {
        piece p = piece_of(l, item);
        const ptrdiff_t packed = p.group * padded + p.output;
        for (int i = 0; i < p.pixels; i++) x[i] = (const float *)x_ + next_window(l, &p) + p.group * inputs;
        m.weights = (const float *)l->weights + packed * l->kernel_height * l->kernel_width * inputs;
        m.bias = l->bias + packed;
        multiply(&m, x, p.pixels, p.outputs, other_ ? (const float *)other_ + p.place : NULL, (float *)y_ + p.place);
        finish(l, (float *)y_ + p.place, p.pixels, p.outputs, l->outputs);
    }
}
