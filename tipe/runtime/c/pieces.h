#pragma once
#include "base.h"

/* An item of a convolution is `span` pixels by CHUNK outputs of one group. Items go `by_channel` if the weights
 * outweigh the input. */
enum { CHUNK = 64, MOST_SPAN = 96 };

typedef struct {
    int group, output, outputs, pixels; /* `output` is the first of `outputs`, within the group */
    ptrdiff_t place;                    /* of its first result */
    int image, down, across;            /* its next pixel */
} piece;

INLINE piece piece_of(const layer *l, int item) {
    const int outputs = l->outputs / l->groups, chunks = blocks(outputs, CHUNK);
    const int plane = l->out_height * l->out_width, pixels = l->images * plane, spans = blocks(pixels, l->span);
    const int part = l->by_channel ? item / spans : item % (l->groups * chunks);
    const int start = (l->by_channel ? item % spans : item / (l->groups * chunks)) * l->span;
    const int group = part / chunks, output = part % chunks * CHUNK;
    const piece p = {group, output, smaller(CHUNK, outputs - output), smaller(l->span, pixels - start),
                     (ptrdiff_t)start * l->outputs + group * outputs + output,
                     start / plane, start % plane / l->out_width, start % l->out_width};
    return p;
}

/* Where the next pixel's window starts, in images that are padded already. */
INLINE ptrdiff_t next_window(const layer *l, piece *p) {
    const ptrdiff_t pixel = (ptrdiff_t)(p->image * l->height + p->down * l->stride_y) * l->width + p->across * l->stride_x;
    if (++p->across == l->out_width) p->across = 0, p->down++;
    if (p->down == l->out_height) p->down = 0, p->image++;
    return pixel * l->channels;
}

/* A window's inputs are `down` by `across` runs of `run` elements, which lie so far apart. */
typedef struct {
    int down, across, run;
    ptrdiff_t down_step, across_step;
} runs;

INLINE runs runs_of(const layer *l) {
    const int inputs = l->channels / l->groups, joined = l->groups == 1 && l->dilation_x == 1;
    const runs r = {l->kernel_height, joined ? 1 : l->kernel_width, joined ? l->kernel_width * inputs : inputs,
                    (ptrdiff_t)l->dilation_y * l->width * l->channels, l->dilation_x * l->channels};
    return r;
}
