#pragma once
#include "functions.h"
#include "int8.h"
#include "pieces.h"

/* Integer products. Weights lie from -64 to 64, so two of them by two bytes fit in 16 bits, as x86 needs without VNNI.
 * Every instruction set thus gives the same sums. */
#if LANES == 4 && defined(__ARM_FEATURE_DOTPROD)
#define ARM_DOT
#include <arm_neon.h>
#endif
#ifndef HAS_VNNI /* tipe's own build asks the processor */
#if defined(WIDE_X86) && (defined(__AVX512VNNI__) || (LANES == 8 && defined(__AVXVNNI__)))
#define HAS_VNNI 1
#else
#define HAS_VNNI 0
#endif
#endif

/* `sum`, and the products of each lane's four bytes and four weights; but see `excess`. */
INLINE ints dot(ints sum, quads x, quads w, const int vnni) {
    (void)vnni;
#if defined(WIDE_X86)
    ints pairs;
    if (vnni) {
#if LANES == 16
        __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));
#else
        __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(x), "x"(w));
#endif
        return sum;
    }
    __asm__("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
            : "+v"(sum), "=&v"(pairs) : "v"(x), "v"(w), "v"(0x10001 + (ints){0}));
    return sum;
#elif defined(ARM_DOT)
    return (ints)vdotq_s32((int32x4_t)sum, (int8x16_t)(x ^ 0x80808080), (int8x16_t)w);
#elif LANES > 1
    typedef int16_t halves __attribute__((vector_size(4 * LANES)));
    const halves even = (halves)(x & 0xff00ff), odd = (halves)(x >> 8 & 0xff00ff);
    const halves w_even = (halves)(w << 8) >> 8, w_odd = (halves)w >> 8;
#if defined(__wasm__)
    return sum + __builtin_wasm_dot_s_i32x4_i16x8(even, w_even) + __builtin_wasm_dot_s_i32x4_i16x8(odd, w_odd);
#elif LANES == 4 && defined(__SSE2__)
    return sum + __builtin_ia32_pmaddwd128(even, w_even) + __builtin_ia32_pmaddwd128(odd, w_odd);
#else
    const quads pairs = (quads)(even * w_even + odd * w_odd);
    return sum + ((ints)(pairs << 16) >> 16) + ((ints)pairs >> 16);
#endif
#else
    UNROLLED for (int shift = 0; shift < 32; shift += 8) sum += (int)(x >> shift & 255) * (int8_t)(w >> shift);
    return sum;
#endif
}

/* Arm's product takes signed bytes, so 128 less. This adds up what is then to be taken from the sums. */
INLINE ints excess(ints sum, quads w) {
#if defined(ARM_DOT)
    sum = dot(sum, (quads){0}, w, 0);
#endif
    return (void)w, sum;
}

/* To within 1e-4, which is far less than a step. */
INLINE vec rough_silu(vec x) {
    const vec power = clamp(x * -1.44269504f, -126, 126), shifted = power + ROUNDER, r = power - (shifted - ROUNDER);
    vec e = 0.99992807f + r * (0.69326099f + r * (0.24261112f + r * 0.05517167f));
    const quads bits = load_quads(&e) + (load_quads(&shifted) << 23);
    memcpy(&e, &bits, sizeof e);
    return x / (1 + e);
}

INLINE void settle_as(const layer *l, const int32_t *sums, int pixels, int channel, int count, const float *residual,
                      void *y, ptrdiff_t place, const int function, const float *steps, const int gives_bytes) {
    const int step_zero = l->step_zero, zero = l->y_zero, pitch = l->outputs;
    const float low = l->low, high = l->high;
    for (int i = 0; i < count; i += LANES) {
        const vec scale = load(l->bias + channel + i), step = steps ? load(steps + channel + i) : scale;
        const vec gain = l->gains ? load(l->gains + channel + i) : splat(1);
        for (ptrdiff_t p = 0, at = place + i; p < pixels; p++, at += pitch) {
            vec x = as_floats((ints)load_quads(sums + p * CHUNK + i)) * scale;
            if (steps) x = (nearest_step(x, step_zero) - ROUNDER) * step;
            if (residual) x += load(residual + at);
            if (USES(HARD_SWISH) && function == HARD_SWISH) x = hard_swish(x);
            else if (USES(SILU) && function == SILU) x = rough_silu(x);
            else if (USES(GELU) && function == GELU) x = gelu(x);
            else x = clamp(x, low, high);
            if (gives_bytes) store_bytes((uint8_t *)y + at, x * gain, zero, count - i);
            else store((float *)y + at, x, count - i);
        }
    }
}

#define SETTLE(...) settle_as(l, sums, pixels, channel, count, __VA_ARGS__)
#define SETTLE_PLAINLY(kind)                                         \
    if (USES(kind) && l->function == kind) {                         \
        if (l->gives_bytes) SETTLE(NULL, y, place, kind, NULL, 1);   \
        else SETTLE(NULL, y, place, kind, NULL, 0);                  \
        return;                                                      \
    }

/* From sums, as [pixel][CHUNK], to `count` results of each pixel. A sum is multiplied by its output's scale, in `bias`.
 * It is rounded, if there are `steps`; gets any residual, and the function; and is stored as a float or a byte. */
static void settle(const layer *l, const int32_t *sums, int pixels, int channel, int count, const float *residual,
                   void *y, ptrdiff_t place) {
    if (LANES > 1 && !residual && !l->steps) { /* as after short sums, where this is most of the work */
        SETTLE_PLAINLY(IDENTITY)
        SETTLE_PLAINLY(HARD_SWISH)
        SETTLE_PLAINLY(SILU)
    }
    SETTLE(residual, y, place, l->function, l->steps, l->gives_bytes);
}
