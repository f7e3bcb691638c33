#include "dot.h"

#define RUN_PIXELS (LANES > 1 ? 7 : 1) /* which divides the sides of ImageNet's networks */

/* Up to four rows of a column, side by side in each lane. */
INLINE quads column_of(const uint8_t *x, ptrdiff_t row, int rows) {
    quads column = load_bytes(x);
    UNROLLED for (int i = 1; i < 4; i++) column |= i < rows ? load_bytes(x + i * row) << 8 * i : (quads){0};
    return column;
}

/* A vector of channels of RUN_PIXELS in a row, for a window of K by K at stride S. Each input is loaded once. */
INLINE void run_int8(const layer *l, const uint8_t *x, int channel, int32_t *result, const int K, const int S,
                     const int vnni) {
    const ptrdiff_t pitch = l->channels, row = l->width * pitch;
    ints sums[RUN_PIXELS], more = {0};
    quads weights[7];
    UNROLLED for (int p = 0; p < RUN_PIXELS; p++) sums[p] = (ints)load_quads(l->table + channel);
    UNROLLED for (int i = 0; i < K; i += 4) {
        const int32_t *w = (const int32_t *)l->weights + i / 4 * K * pitch + channel;
        const uint8_t *source = x + i * row + channel;
        UNROLLED for (int j = 0; j < K; j++) more = excess(more, weights[j] = load_quads(w + j * pitch));
        UNROLLED for (int c = 0; c < (RUN_PIXELS - 1) * S + K; c++, source += pitch) {
            const quads column = column_of(source, row, K - i);
            UNROLLED for (int j = c % S; j < K; j += S) {
                if (j <= c && (c - j) / S < RUN_PIXELS) sums[(c - j) / S] = dot(sums[(c - j) / S], column, weights[j], vnni);
            }
        }
    }
    UNROLLED for (int p = 0; p < RUN_PIXELS; p++) sums[p] -= more, memcpy(result + p * CHUNK, sums + p, sizeof more);
}

/* For windows of any other size. */
INLINE void pixel_int8(const layer *l, const uint8_t *x, int channel, int32_t *result, const int vnni) {
    const ptrdiff_t pitch = l->channels, row = l->dilation_y * l->width * pitch;
    const int32_t *w = (const int32_t *)l->weights + channel;
    ints sum = (ints)load_quads(l->table + channel), more = {0};
    for (int i = 0; i < l->kernel_height; i += 4) {
        for (int j = 0; j < l->kernel_width; j++, w += pitch) {
            const quads column = column_of(x + i * row + j * l->dilation_x * pitch + channel, row, l->kernel_height - i);
            sum = dot(sum, column, load_quads(w), vnni), more = excess(more, load_quads(w));
        }
    }
    sum -= more, memcpy(result, &sum, sizeof sum);
}

INLINE void row_int8(const layer *l, const uint8_t *x, const float *residual, void *y, ptrdiff_t place, const int vnni) {
    const int is_square = l->kernel_height == l->kernel_width && l->dilation_y == 1 && l->dilation_x == 1;
    const int taps = LANES > 1 && is_square && l->out_width >= RUN_PIXELS ? l->kernel_width : 0, stride = l->stride_x;
    const int pixels = smaller(RUN_PIXELS, l->out_width);
    int32_t sums[RUN_PIXELS * CHUNK] ALIGNED;
    for (int done = 0; done < l->out_width; done += pixels) {
        const ptrdiff_t start = (ptrdiff_t)smaller(done, l->out_width - pixels) * l->channels; /* the last overlaps */
        for (int chunk = 0; chunk < l->channels; chunk += CHUNK) {
            const int count = smaller(CHUNK, l->channels - chunk);
            for (int i = 0; i < count; i += LANES) {
                const uint8_t *source = x + start * stride;
                if (taps == 3 && stride == 1) run_int8(l, source, chunk + i, sums + i, 3, 1, vnni);
                else if (taps == 3 && stride == 2) run_int8(l, source, chunk + i, sums + i, 3, 2, vnni);
                else if (taps == 5 && stride == 1) run_int8(l, source, chunk + i, sums + i, 5, 1, vnni);
                else if (taps == 5 && stride == 2) run_int8(l, source, chunk + i, sums + i, 5, 2, vnni);
                else if (taps == 7 && stride == 1) run_int8(l, source, chunk + i, sums + i, 7, 1, vnni);
                else for (int p = 0; p < pixels; p++)
                    pixel_int8(l, source + p * stride * l->channels, chunk + i, sums + p * CHUNK + i, vnni);
            }
            settle(l, sums, pixels, chunk, count, residual, y, place + start + chunk);
        }
    }
}

/* `depthwise`, of bytes that are padded already. The weights are [four rows][column][channel], with those rows in one
 * number, the first lowest. An item is a row of the result. */
KERNEL(depthwise_int8) {
    (void)scratch_;
    for (int item = first; item < last; item++) {
        const ptrdiff_t row = item / l->out_height * l->height + item % l->out_height * l->stride_y;
        const uint8_t *x = (const uint8_t *)x_ + row * l->width * l->channels;
        const ptrdiff_t place = (ptrdiff_t)item * l->out_width * l->channels;
        if (HAS_VNNI) row_int8(l, x, (const float *)other_, y_, place, 1);
        else row_int8(l, x, (const float *)other_, y_, place, 0);
    }
}
