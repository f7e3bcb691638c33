#include "dot.h"

/* A tile keeps the sums of P pixels by V vectors of outputs in registers. A strip of pixels is settled at a time. */
#if LANES == 16 || (LANES == 4 && defined(__aarch64__))
#define TILE_PIXELS 6
#define TILE_VECTORS 4
#elif LANES > 1
#define TILE_PIXELS 4
#define TILE_VECTORS 2
#else
#define TILE_PIXELS 1
#define TILE_VECTORS 1
#endif
#define STRIP_PIXELS (LANES > 1 ? 12 : 1)

INLINE void tile_int8(runs r, const uint8_t *const *x, const int8_t *w, int width, const int32_t *bias, int32_t *result,
                      const int P, const int V, const int vnni) {
    ints sums[STRIP_PIXELS][TILE_VECTORS], more[TILE_VECTORS];
    quads weights[TILE_VECTORS];
    UNROLLED for (int v = 0; v < V; v++) {
        more[v] = (ints){0};
        UNROLLED for (int p = 0; p < P; p++) sums[p][v] = (ints)load_quads(bias + v * LANES);
    }
    for (int i = 0; i < r.down; i++) {
        for (int j = 0; j < r.across; j++) {
            const ptrdiff_t start = i * r.down_step + j * r.across_step, end = start + r.run;
            for (ptrdiff_t k = start; k < end; k += 4, w += 4 * width) {
                UNROLLED for (int v = 0; v < V; v++) {
                    more[v] = excess(more[v], weights[v] = load_quads(w + 4 * v * LANES));
                    if (v * LANES % BLOCK == 0) prefetch(w, v * LANES + 8 * CHUNK);
                }
                UNROLLED for (int p = 0; p < P; p++) {
                    uint32_t four;
                    memcpy(&four, x[p] + k, 4);
                    UNROLLED for (int v = 0; v < V; v++) sums[p][v] = dot(sums[p][v], four + (quads){0}, weights[v], vnni);
                }
            }
        }
    }
    UNROLLED for (int p = 0; p < P; p++) {
        UNROLLED for (int v = 0; v < V; v++) {
            const ints sum = sums[p][v] - more[v];
            memcpy(result + p * CHUNK + v * LANES, &sum, sizeof sum);
        }
    }
}

INLINE void strip_int8(runs r, const uint8_t *const *x, int pixels, const int8_t *w, int width, const int32_t *bias,
                       int32_t *result, const int V, const int vnni) {
    for (int done = 0; done < pixels; done += TILE_PIXELS) {
        if (pixels - done > 1) tile_int8(r, x + done, w, width, bias, result + done * CHUNK, TILE_PIXELS, V, vnni);
        else tile_int8(r, x + done, w, width, bias, result + done * CHUNK, 1, V, vnni);
    }
}

INLINE void piece_int8(const layer *l, piece p, const uint8_t *input, const float *residual, void *y, const int vnni) {
    const runs r = runs_of(l);
    const int channel = p.group * (l->outputs / l->groups) + p.output, skipped = p.group * (l->channels / l->groups);
    const int8_t *weights = (const int8_t *)l->weights + (ptrdiff_t)channel * r.down * r.across * blocks(r.run, 4) * 4;
    const uint8_t *x[STRIP_PIXELS];
    int32_t sums[STRIP_PIXELS * CHUNK] ALIGNED;
    for (int done = 0; done < p.pixels; done += STRIP_PIXELS) {
        const int count = smaller(STRIP_PIXELS, p.pixels - done);
        for (int i = 0; i < STRIP_PIXELS; i++) x[i] = i < count ? input + next_window(l, &p) + skipped : input;
        for (int i = 0; i < p.outputs; i += TILE_VECTORS * LANES) {
            const int left = smaller(blocks(p.outputs - i, LANES), TILE_VECTORS);
            UNROLLED for (int V = 1; V <= TILE_VECTORS; V++) {
                if (V == left) strip_int8(r, x, count, weights + 4 * i, p.outputs, l->table + channel + i, sums + i, V, vnni);
            }
        }
        settle(l, sums, count, channel, p.outputs, residual, y, p.place + (ptrdiff_t)done * l->outputs);
    }
}

/* `conv`, of bytes. Each run is padded to fours, and the weights are [chunk of outputs][four inputs][output][4].
 * The table has the number that each output's sum starts from. */
KERNEL(conv_int8) {
    (void)scratch_;
    for (int item = first; item < last; item++) {
        if (HAS_VNNI) piece_int8(l, piece_of(l, item), (const uint8_t *)x_, (const float *)other_, y_, 1);
        else piece_int8(l, piece_of(l, item), (const uint8_t *)x_, (const float *)other_, y_, 0);
    }
}
