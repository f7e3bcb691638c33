#pragma once
#include "vector.h"

/* In 8 bits, a tensor holds whole numbers, each stored as a byte that is `zero` more. A lane of `quads` is four bytes. */
#if LANES > 1
typedef uint32_t quads __attribute__((vector_size(4 * LANES)));
typedef uint8_t bytes __attribute__((vector_size(LANES)));
INLINE vec as_floats(ints x) { return __builtin_convertvector(x, vec); }
#else
typedef uint32_t quads;
typedef uint8_t bytes;
INLINE vec as_floats(ints x) { return (float)x; }
#endif

#if (LANES == 16 && defined(__AVX512DQ__)) || (LANES == 8 && defined(__AVX2__))
#define WIDE_X86
#endif

INLINE quads load_quads(const void *p) {
    quads v;
    memcpy(&v, p, sizeof v);
    return v;
}

/* A byte to each lane. */
INLINE quads load_bytes(const uint8_t *p) {
    quads v;
#if defined(WIDE_X86)
    __asm__("vpmovzxbd %1, %0" : "=v"(v) : "m"(*(const uint8_t(*)[LANES])p)); /* gcc would take them one at a time */
#elif LANES > 1
    bytes b;
    memcpy(&b, p, sizeof b);
    v = __builtin_convertvector(b, quads);
#else
    v = *p;
#endif
    return v;
}

/* The nearest whole number that a byte can stand for, plus 1.5 * 2^23. That leaves it in the low bits. */
#define ROUNDER 12582912.0f
INLINE vec nearest_step(vec x, int zero) { return clamp(x, (float)-zero, (float)(255 - zero)) + ROUNDER; }

INLINE void store_bytes(uint8_t *p, vec x, int zero, int count) {
    const vec rounded = nearest_step(x, zero);
    const quads low = load_quads(&rounded) + (uint32_t)zero;
#if LANES > 1
    const bytes b = __builtin_convertvector(low, bytes);
#else
    const bytes b = (uint8_t)low;
#endif
    if (LANES == 1 || count >= LANES) {
        memcpy(p, &b, LANES);
    } else if (LANES == 16 && count == 8) {
        memcpy(p, &b, LANES / 2);
    } else {
        const volatile int rest = count; /* clang 14 never finishes WebAssembly for some counts, if it knows them */
        memcpy(p, &b, rest);
    }
}
