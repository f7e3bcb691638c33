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

#define EACH_SUM(kind, result)                                                                       \
    if (!USES(kind) || l->function != kind) {                                                        \
    } else for (int i = 0; i < count; i += LANES) {                                                  \
        const vec scale = load(l->bias + channel + i), step = steps ? load(steps + channel + i) : scale; \
        const vec gain = l->gains ? load(l->gains + channel + i) : splat(1);                         \
        for (ptrdiff_t p = 0, at = place + i; p < pixels; p++, at += pitch) {                        \
            vec x = as_floats((ints)load_quads(sums + p * CHUNK + i)) * scale;                       \
            if (steps) x = (nearest_step(x, step_zero) - ROUNDER) * step;                            \
            if (residual) x += load(residual + at);                                                  \
            x = (result);                                                                            \
            if (gives_bytes) store_bytes((uint8_t *)y + at, x * gain, zero, count - i);              \
            else store((float *)y + at, x, count - i);                                               \
        }                                                                                            \
    }

/* From sums, as [pixel][CHUNK], to `count` results of each pixel. A sum is multiplied by its output's scale, in `bias`.
 * It is rounded, if there are `steps`; gets any residual, and the function; and is stored as a float or a byte. */
static void settle(const layer *l, const int32_t *sums, int pixels, int channel, int count, const float *residual, void *y,
                   ptrdiff_t place) {
    const int step_zero = l->step_zero, zero = l->y_zero, gives_bytes = l->gives_bytes, pitch = l->outputs;
    const float low = l->low, high = l->high, *steps = l->steps;
    EACH_SUM(IDENTITY, clamp(x, low, high))
    EACH_SUM(HARD_SWISH, hard_swish(x))
    EACH_SUM(SILU, x * sigmoid(x))
    EACH_SUM(GELU, gelu(x))
}
