#pragma once
#include "base.h"

/* Weights are packed in blocks of 16 channels, so that one file suits any width of vector.
 * A load may pass the end of a tensor by less than a block, for which the arena and the weights have room. */
enum { BLOCK = 16 };

#if defined(TIPE_SCALAR) || !defined(__GNUC__)
#define LANES 1
#elif defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#elif defined(__SSE2__) || defined(__ARM_NEON) || defined(__wasm_simd128__)
#define LANES 4
#else
#define LANES 1
#endif

#if LANES > 1
typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec if_above(vec a, vec b, vec then, vec otherwise) {
    ints above = a > b;
    return (vec)((above & (ints)then) | (~above & (ints)otherwise));
}
#else
typedef float vec;
typedef int32_t ints;
INLINE vec splat(float x) { return x; }
INLINE vec if_above(vec a, vec b, vec then, vec otherwise) { return a > b ? then : otherwise; }
#endif

INLINE vec load(const float *p) {
    vec v;
    memcpy(&v, p, sizeof v);
    return v;
}

/* Asks for the float that lies `ahead` of p, which need not exist. Only wide vectors outrun the caches. */
INLINE void prefetch(const void *p, ptrdiff_t ahead) {
#if LANES >= 8
    __builtin_prefetch((const void *)((uintptr_t)p + ahead * sizeof(float)));
#endif
    (void)p, (void)ahead;
}

/* Stores the first `count` lanes, or all. The pieces have fixed sizes, since a call of memcpy would cost more. */
INLINE void store(float *p, vec v, int count) {
    if (USUALLY(count >= LANES)) {
        memcpy(p, &v, sizeof v);
        return;
    }
#if LANES == 16
    __builtin_ia32_storeups512_mask(p, v, (unsigned short)((1 << count) - 1));
#else
    float lanes[LANES];
    int done = 0;
    memcpy(lanes, &v, sizeof v);
    UNROLLED for (int piece = 8; piece > 0; piece /= 2) {
        if (piece < LANES && count & piece) {
            memcpy(p + done, lanes + done, piece * sizeof(float));
            done += piece;
        }
    }
#endif
}

/* Where either is NaN, these give the second, as x86's instructions do; compilers do not find those by themselves. */
#if LANES == 16 && !defined(__clang__)
INLINE vec most(vec a, vec b) { return __builtin_ia32_maxps512_mask(a, b, a, 0xffff, 4); }
INLINE vec least(vec a, vec b) { return __builtin_ia32_minps512_mask(a, b, a, 0xffff, 4); }
#elif LANES == 8
INLINE vec most(vec a, vec b) { return __builtin_ia32_maxps256(a, b); }
INLINE vec least(vec a, vec b) { return __builtin_ia32_minps256(a, b); }
#elif LANES == 4 && defined(__wasm__)
INLINE vec most(vec a, vec b) { return __builtin_wasm_pmax_f32x4(b, a); }
INLINE vec least(vec a, vec b) { return __builtin_wasm_pmin_f32x4(b, a); }
#else
INLINE vec most(vec a, vec b) { return if_above(a, b, a, b); }
INLINE vec least(vec a, vec b) { return if_above(b, a, a, b); }
#endif

/* A NaN passes through. */
INLINE vec clamp(vec x, float low, float high) { return least(splat(high), most(splat(low), x)); }

/* Adds a part of a long sum to it, as Kahan does, so that its error does not grow with its length. Returns zero. */
enum { LONGEST_PART = 32 };
typedef struct { vec sum, excess; } long_sum;
INLINE vec carry(long_sum *total, vec part) {
    const vec term = part - total->excess, rounded = total->sum + term, excess = (rounded - total->sum) - term;
    total->sum = rounded, total->excess = if_above(splat(1), excess - excess, excess, splat(0)); /* none if infinite */
    return splat(0);
}
