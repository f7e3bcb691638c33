#pragma once
#include "vector.h"

/* Functions of one element. Those that a clamp can do, such as ReLU, are `low` and `high` instead. */
enum {
    IDENTITY, LEAKY_RELU, ELU, HARD_SIGMOID, HARD_SWISH, SIGMOID, SILU, GELU, GELU_TANH, ERF, EXP, NEG, RECIPROCAL,
    ABS, TANH, SOFTPLUS, LOG, SQRT, ROUND, NARROW
};

#ifndef USES /* an export names those that its model has, and the code of the rest is left out */
#define USES(function) 1
#endif

/* 2^n exp(r), for x = n log(2) + r. Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the low bits. */
INLINE vec exponential(vec x) {
    vec bounded = clamp(x, -87.0f, 89.0f), shifted = bounded * 1.44269504f + 12582912.0f, n, r, half_power;
    ints bits;
    memcpy(&bits, &shifted, sizeof bits);
    bits -= 0x4b400000;
#if LANES > 1
    n = __builtin_convertvector(bits, vec);
#else
    n = (float)bits;
#endif
    bits = ((bits + 126) & 255) << 23; /* half of 2^n, since 2^128 has no float */
    memcpy(&half_power, &bits, sizeof bits);
    r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
    r = 1 + r * (1 + r * (0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720))))));
    return 2 * r * half_power;
}

/* For x from -127, which gives 0, to 128, which gives infinity. It is good to 2e-7. Its time is that of its longest
 * chain of steps, so the polynomial is summed in pairs of terms (Estrin's scheme). */
INLINE vec power_of_two(vec x) {
    vec shifted = x + (12582912.0f + 127), r, square, tail, power;
    ints bits;
    memcpy(&bits, &shifted, sizeof bits);
#if LANES > 1
    r = x - __builtin_convertvector(bits - (0x4b400000 + 127), vec);
#else
    r = x - (float)(bits - (0x4b400000 + 127));
#endif
    bits = (bits & 255) << 23;
    memcpy(&power, &bits, sizeof bits);
    square = r * r;
    tail = (0.2402212f + r * 0.055507133f) + square * (0.0096755493f + r * 0.0013276495f);
    return ((1 + r * 0.69314697f) + square * tail) * power;
}

/* value * sigmoid(x) */
INLINE vec gated(vec value, vec x) { return value / (1 + power_of_two(clamp(x * -1.44269504f, -127.0f, 128.0f))); }

INLINE vec hard_swish(vec x) { return x * clamp(x * (1.0f / 6) + 0.5f, 0, 1); }

/* The logarithm of the normal distribution's tail is a polynomial, fitted to within 1e-7 from 0 to 6. */
INLINE vec gelu(vec x) {
    const vec s = least(splat(6), most(x, -x)), high = -4.9468357e-4f + s * (-3.2484633e-5f + s * 6.1198094e-6f);
    const vec low = -0.45912032f + s * (-0.052784632f + s * (7.508228e-3f + s * high));
    return most(splat(0), x) - s * power_of_two(-1 + s * (-1.151115f + s * low));
}

/* Abramowitz and Stegun's 7.1.26, and the Taylor series where that would cancel. */
INLINE vec error_function(vec x) {
    const vec s = x * x, t = 1 / (1 + 0.3275911f * most(x, -x));
    const vec terms = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
    const vec large = 1 - exponential(-s) * t * terms;
    const vec small = 1 + s * (-1.0f / 3 + s * (0.1f + s * (-1.0f / 42 + s * (1.0f / 216 - s * (1.0f / 1320)))));
    return if_above(splat(0.25f), s, 1.12837917f * x * small, if_above(x, splat(0), large, -large));
}

/* Adding `p` times x's power of two rounds away the bits that a narrower float lacks. */
INLINE float narrowed(float x, float p, float largest) {
    float shift = fminf(fmaxf(fabsf(x), 4 / largest), 1e30f);
    volatile float sum;
    uint32_t bits;
    memcpy(&bits, &shift, sizeof bits);
    bits &= 0x7f800000u;
    memcpy(&shift, &bits, sizeof bits);
    sum = x + p * shift, x = sum - p * shift;
    return fabsf(x) > largest ? x * INFINITY : x;
}

INLINE float rare_function(int function, float x, float p, float q) {
    switch (function) {
    case ELU: return x > 0 ? x : p * expm1f(x);
    case ABS: return fabsf(x);
    case TANH: return tanhf(x);
    case SOFTPLUS: return fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
    case LOG: return logf(x);
    case SQRT: return sqrtf(x);
    case NARROW: return narrowed(x, p, q);
    default: return rintf(x);
    }
}

#define EACH_VECTOR(result)                                       \
    for (; runs--; source += pitch, target += pitch) {            \
        for (int i = 0; i < count; i += LANES) {                  \
            vec x = load(source + i);                             \
            store(target + i, (result), count - i);               \
        }                                                         \
    }                                                             \
    break

/* The layer's `function`, with the settings `p` and `q`, of `runs` runs of `count` elements, `pitch` apart. */
static void apply(const layer *l, const float *source, float *target, int runs, int count, ptrdiff_t pitch) {
    const float p = l->p, q = l->q, low = l->low, high = l->high;
    switch (l->function) {
    case IDENTITY: EACH_VECTOR(clamp(x, low, high));
    case LEAKY_RELU: EACH_VECTOR(if_above(x, splat(0), x, p * x));
    case HARD_SIGMOID: EACH_VECTOR(clamp(p * x + q, 0, 1));
    case HARD_SWISH: EACH_VECTOR(hard_swish(x));
    case SIGMOID: EACH_VECTOR(gated(splat(1), x));
    case SILU: EACH_VECTOR(gated(x, x));
    case GELU_TANH: EACH_VECTOR(gated(x, x * (1.5957691216f + 0.0713548163f * x * x)));
    case GELU: EACH_VECTOR(gelu(x));
    case ERF: EACH_VECTOR(error_function(x));
    case EXP: EACH_VECTOR(exponential(x));
    case NEG: EACH_VECTOR(-x);
    case RECIPROCAL: EACH_VECTOR(1 / x);
    default:
        for (; runs--; source += pitch, target += pitch) {
            for (int i = 0; i < count; i++) target[i] = rare_function(l->function, source[i], p, q);
        }
    }
}

/* What a layer does last to `pixels` runs of `count` results, `pitch` apart, while they are still in the cache. */
INLINE void finish(const layer *l, float *y, int pixels, int count, ptrdiff_t pitch) {
    if (l->function == IDENTITY) return;
    if (count == pitch) count *= pixels, pixels = 1;
    apply(l, y, y, pixels, count, pitch);
}
