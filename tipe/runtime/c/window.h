#pragma once
#include "base.h"

/* Along one axis: the taps of a window from `first` up to `last` lie in the image; tap 0 would be at `start`. */
typedef struct { int start, first, last; } reach;

INLINE int taps_before(int edge, int start, int taps, int dilation) {
    return smaller(taps, dilation == 1 ? larger(0, edge - start) : blocks(larger(0, edge - start), dilation));
}

INLINE reach reach_of(int place, int stride, int padding, int taps, int dilation, int size) {
    const int start = place * stride - padding;
    const reach r = {start, taps_before(0, start, taps, dilation), taps_before(size, start, taps, dilation)};
    return r;
}

INLINE reach reach_down(const layer *l, int row) {
    return reach_of(row, l->stride_y, l->top, l->kernel_height, l->dilation_y, l->height);
}

INLINE reach reach_across(const layer *l, int column) {
    return reach_of(column, l->stride_x, l->left, l->kernel_width, l->dilation_x, l->width);
}

/* Where tap (i, j) lies in an image's input. */
INLINE ptrdiff_t tap_place(const layer *l, int image, reach down, reach across, int i, int j) {
    const ptrdiff_t row = image * l->height + down.start + i * l->dilation_y;
    return (row * l->width + across.start + j * l->dilation_x) * l->channels;
}

/* The kinds of pooling. An average either leaves the padding out, or counts it as zeros. */
enum { LARGEST, AVERAGE, PADDED_AVERAGE };

INLINE int divisor(const layer *l, reach down, reach across) {
    if (l->operation == AVERAGE) return (down.last - down.first) * (across.last - across.first);
    return taps_before(l->height + l->bottom, down.start, l->kernel_height, l->dilation_y) *
           taps_before(l->width + l->right, across.start, l->kernel_width, l->dilation_x);
}
