#include "functions.h"
#include "window.h"

enum { RUN = 8, MOST_TAPS = 7 };

/* A vector of channels of RUN pixels in a row, for a window K wide at stride S. Each input is loaded once. */
INLINE void depthwise_run(const layer *l, const float *x, reach down, int column, int channel, float *y, const int K,
                          const int S) {
    const ptrdiff_t pitch = l->channels, packed = blocks(l->channels, BLOCK) * BLOCK;
    const int left = column * S - l->left, first = -left, last = l->width - left;
    vec sums[RUN], weights[MOST_TAPS];
    UNROLLED for (int p = 0; p < RUN; p++) sums[p] = load(l->bias + channel);
    for (int i = down.first; i < down.last; i++) {
        ptrdiff_t place = ((ptrdiff_t)(down.start + i * l->dilation_y) * l->width + left) * pitch + channel;
        const float *w = (const float *)l->weights + i * K * packed + channel;
        UNROLLED for (int j = 0; j < K; j++) weights[j] = load(w + j * packed);
        UNROLLED for (int c = 0; c < (RUN - 1) * S + K; c++, place += pitch) {
            if (c < first || c >= last) continue;
            const vec input = load(x + place);
            UNROLLED for (int j = c % S; j < K; j += S) {
                if (j <= c && (c - j) / S < RUN) sums[(c - j) / S] += weights[j] * input;
            }
        }
    }
    UNROLLED for (int p = 0; p < RUN; p++) {
        if (column + p < l->out_width)
            store(y + (column + p) * pitch + channel, clamp(sums[p], l->low, l->high), l->channels - channel);
    }
}

INLINE void depthwise_row(const layer *l, const float *x, reach down, float *y, const int K, const int S) {
    for (int column = 0; column < l->out_width; column += RUN) {
        for (int channel = 0; channel < l->channels; channel += LANES)
            depthwise_run(l, x, down, column, channel, y, K, S);
    }
}

/* For windows of any other size. */
INLINE void depthwise_pixel(const layer *l, const float *x, reach down, reach across, float *y) {
    const ptrdiff_t packed = blocks(l->channels, BLOCK) * BLOCK;
    for (int channel = 0; channel < l->channels; channel += LANES) {
        vec sum = load(l->bias + channel);
        for (int i = down.first; i < down.last; i++) {
            const float *w = (const float *)l->weights + i * l->kernel_width * packed + channel;
            for (int j = across.first; j < across.last; j++)
                sum += load(w + j * packed) * load(x + tap_place(l, 0, down, across, i, j) + channel);
        }
        store(y + channel, clamp(sum, l->low, l->high), l->channels - channel);
    }
}

/* One filter for each channel, with the weights as [tap][channel]. An item is a row of the result. */
KERNEL(depthwise) {
    const layer own = *l, *const s = &own; /* which no store can change, so that its fields stay in registers */
    const int taps = s->dilation_x == 1 ? s->kernel_width : 0, stride = s->stride_x;
    (void)other_, (void)scratch_;
    for (int item = first; item < last; item++) {
        const reach down = reach_down(s, item % s->out_height);
        const float *x = (const float *)x_ + (ptrdiff_t)(item / s->out_height) * s->height * s->width * s->channels;
        float *y = (float *)y_ + (ptrdiff_t)item * s->out_width * s->channels;
        if (taps == 3 && stride == 1) depthwise_row(s, x, down, y, 3, 1);
        else if (taps == 3 && stride == 2) depthwise_row(s, x, down, y, 3, 2);
        else if (taps == 5 && stride == 1) depthwise_row(s, x, down, y, 5, 1);
        else if (taps == 5 && stride == 2) depthwise_row(s, x, down, y, 5, 2);
        else if (taps == 7 && stride == 1) depthwise_row(s, x, down, y, 7, 1);
        else {
            for (int i = 0; i < s->out_width; i++) depthwise_pixel(s, x, down, reach_across(s, i), y + i * s->channels);
        }
        finish(l, y, s->out_width, s->channels, s->channels);
    }
}
