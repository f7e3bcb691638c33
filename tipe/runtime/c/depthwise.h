#include "functions.h"
#include "window.h"

/* V vectors of channels, of P pixels in a row whose windows are clipped alike. */
INLINE void depthwise_tile(const layer *l, const float *x, ptrdiff_t start, reach down, reach across, int channel,
                           float *y, const int P, const int V) {
    const ptrdiff_t pitch = l->channels, packed = blocks(l->channels, BLOCK) * BLOCK, next = l->stride_x * pitch;
    vec sums[4][4];
    UNROLLED for (int p = 0; p < P; p++) {
        UNROLLED for (int v = 0; v < V; v++) sums[p][v] = load(l->bias + channel + v * LANES);
    }
    for (int i = down.first; i < down.last; i++) {
        ptrdiff_t place = start + (i * l->dilation_y * l->width + across.first * l->dilation_x) * pitch + channel;
        const float *w = (const float *)l->weights + (i * l->kernel_width + across.first) * packed + channel;
        for (int j = across.first; j < across.last; j++, place += l->dilation_x * pitch, w += packed) {
            UNROLLED for (int v = 0; v < V; v++) {
                UNROLLED for (int p = 0; p < P; p++)
                    sums[p][v] += load(w + v * LANES) * load(x + place + p * next + v * LANES);
            }
        }
    }
    UNROLLED for (int p = 0; p < P; p++) {
        UNROLLED for (int v = 0; v < V; v++)
            store(y + p * pitch + channel + v * LANES, clamp(sums[p][v], l->low, l->high),
                  (int)pitch - channel - v * LANES);
    }
}

/* One filter for each channel, with the weights as [tap][channel]. An item is a row of the result. */
KERNEL(depthwise) {
    const layer own = *l, *const s = &own; /* which no store can change, so that its fields stay in registers */
    const float *x = (const float *)x_;
    (void)other_, (void)scratch_;
    for (int item = first; item < last; item++) {
        const reach down = reach_down(s, item % s->out_height);
        float *row = (float *)y_ + (ptrdiff_t)item * s->out_width * s->channels;
        for (int column = 0, count; column < s->out_width; column += count) {
            const reach across = reach_across(s, column), later = reach_across(s, column + 3);
            const ptrdiff_t start = tap_place(s, item / s->out_height, down, across, 0, 0);
            float *y = row + column * s->channels;
            int channel = 0;
            count = column + 4 <= s->out_width && across.first == later.first && across.last == later.last ? 4 : 1;
            if (count == 4) {
                for (; channel + LANES < s->channels; channel += 2 * LANES)
                    depthwise_tile(s, x, start, down, across, channel, y, 4, 2);
                if (channel < s->channels) depthwise_tile(s, x, start, down, across, channel, y, 4, 1);
            } else {
                for (; channel + 3 * LANES < s->channels; channel += 4 * LANES)
                    depthwise_tile(s, x, start, down, across, channel, y, 1, 4);
                for (; channel < s->channels; channel += LANES)
                    depthwise_tile(s, x, start, down, across, channel, y, 1, 1);
            }
        }
        finish(l, row, s->out_width, s->channels, s->channels);
    }
}
