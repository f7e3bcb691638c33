#pragma once
#include "pieces.h"
#include "vector.h"

/* The matrix product behind dense layers and convolutions. A tile keeps the sums of some pixels by some vectors of
 * channels in registers. It broadcasts each input, and reads the weights as [block of outputs][input][16]. */
enum { MOST_PIXELS = 12, MOST_VECTORS = 4 };
#if LANES == 16 || defined(__aarch64__)
#define SUMS 24 /* of 32 registers */
#elif defined(__wasm__)
#define SUMS 8 /* browsers keep some of the 16 for themselves, and a product needs one before it is added */
#else
#define SUMS 12 /* of 16 */
#endif

#if LANES == 8 && __GNUC__ >= 8 /* where it is known to repay the longer code */
#define BY_FOURS _Pragma("GCC unroll 4")
#else
#define BY_FOURS
#endif

typedef struct {
    const float *weights, *bias;
    runs inputs;
    ptrdiff_t pitch; /* from one pixel's outputs to the next's */
    float low, high;
} product;

INLINE void tile(const product *m, const float *const *x, int pixels, int channel, int outputs, const float *residual,
                 float *y, const int P, const int V) {
    const ptrdiff_t block = (ptrdiff_t)m->inputs.down * m->inputs.across * m->inputs.run * BLOCK, pitch = m->pitch;
    const float *w = m->weights + channel / BLOCK * block + channel % BLOCK, *source[MOST_PIXELS];
    const float low = m->low, high = m->high;
    vec sums[MOST_PIXELS][MOST_VECTORS], weights[MOST_VECTORS];
    UNROLLED for (int p = 0; p < P; p++) {
        source[p] = x[smaller(p, pixels - 1)];
        UNROLLED for (int v = 0; v < V; v++) sums[p][v] = m->bias ? load(m->bias + channel + v * LANES) : splat(0);
    }
    for (int i = 0; i < m->inputs.down; i++) {
        for (int j = 0; j < m->inputs.across; j++) {
            const ptrdiff_t start = i * m->inputs.down_step + j * m->inputs.across_step, end = start + m->inputs.run;
            BY_FOURS for (ptrdiff_t k = start; k < end; k++, w += BLOCK) {
                UNROLLED for (int v = 0; v < V; v++) {
                    weights[v] = load(w + v * LANES / BLOCK * block + v * LANES % BLOCK);
                    if (v * LANES % BLOCK == 0) prefetch(w, v * LANES / BLOCK * block + 32 * BLOCK);
                }
                UNROLLED for (int p = 0; p < P; p++) {
                    UNROLLED for (int v = 0; v < V; v++) sums[p][v] += splat(source[p][k]) * weights[v];
                }
            }
        }
    }
    UNROLLED for (int p = 0; p < P; p++) {
        UNROLLED for (int v = 0; v < V; v++) {
            const ptrdiff_t place = p * pitch + channel + v * LANES;
            if (p >= pixels) continue;
            if (residual) sums[p][v] += load(residual + place);
            store(y + place, clamp(sums[p][v], low, high), v < V - 1 ? LANES : outputs - channel - v * LANES);
        }
    }
}

/* All the pixels, for V vectors of channels. Each call compiles tiles of its own sizes. */
INLINE void strip(const product *m, const float *const *x, int pixels, int channel, int outputs, const float *residual,
                  float *y, const int V) {
    const int P = SUMS / V < MOST_PIXELS ? SUMS / V : MOST_PIXELS;
    for (int done = 0, count; done < pixels; done += count) {
        const float *added = residual ? residual + done * m->pitch : NULL;
        float *target = y + done * m->pitch;
        count = smaller(pixels - done, P);
        if (pixels - done > P && pixels - done <= P + (P + 2) / 3) count = (2 * P + 2) / 3; /* leave no thin tile */
        if (count > (2 * P + 2) / 3) {
            tile(m, x + done, count, channel, outputs, added, target, P, V);
        } else if (count > (P + 2) / 3) {
            tile(m, x + done, count, channel, outputs, added, target, (2 * P + 2) / 3, V);
        } else if (count > 1) {
            tile(m, x + done, count, channel, outputs, added, target, (P + 2) / 3, V);
        } else {
            tile(m, x + done, count, channel, outputs, added, target, 1, V);
        }
    }
}

/* y[pixel][output] = clamp(bias + x[pixel] . weights + residual), for up to CHUNK outputs. */
static void multiply(const product *m, const float *const *x, int pixels, int outputs, const float *residual,
                     float *y) {
    /* A wide tile serves few pixels, and those whose inputs would all fall in one set of the cache. */
    const int wide = pixels <= SUMS / 4 || m->inputs.run % 1024 == 0;
    for (int channel = 0; channel < outputs;) {
        const int left = blocks(outputs - channel, LANES);
        if (left >= 4 && wide) {
            strip(m, x, pixels, channel, outputs, residual, y, 4), channel += 4 * LANES;
        } else if (left >= 2) {
            strip(m, x, pixels, channel, outputs, residual, y, 2), channel += 2 * LANES;
        } else {
            strip(m, x, pixels, channel, outputs, residual, y, 1), channel += LANES;
        }
    }
}
