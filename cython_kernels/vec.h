/* The vector type that the kernels are written in, and what C operators cannot say about it.
 * Only this file and amx.h know the instruction set. */
#include <stdint.h>
#include <string.h>

/* Tiles rely on being inlined with constant sizes, which keeps their accumulators in registers.
 * setup.py puts this on every `cdef inline` function of the kernels too. */
#define INLINE static inline __attribute__((always_inline))

/* Defining LANES on the command line builds that width from portable code, for testing. */
#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#define X86(name) _mm512_##name##_ps
#elif defined(__AVX2__)
#define LANES 8
#define X86(name) _mm256_##name##_ps
#elif defined(__SSE2__)
#define LANES 4
#define X86(name) _mm_##name##_ps
#else
#define LANES 4
#endif
#endif

/* Tile sizes: 24 accumulators where there are 32 vector registers, 12 where there are 16. */
enum { TILE_ROWS = 6, WIDEST_TILE = 4, DOT_COLUMNS = 4 };
#if LANES == 16 || defined(__aarch64__)
enum { TILE_COLUMNS = WIDEST_TILE, DOT_ROWS = 6 };
#else
enum { TILE_COLUMNS = WIDEST_TILE / 2, DOT_ROWS = 3 };
#endif

/* The steps of a sum before it is stored. It decides the last bits, so it does not follow a cache's size. */
enum { DEPTH = LANES * TILE_COLUMNS > 8 ? 256 : 512 };

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));

#define FOUR(f, i) f(i), f(i + 1), f(i + 2), f(i + 3)
#if LANES == 16
#define EACH_LANE(f) FOUR(f, 0), FOUR(f, 4), FOUR(f, 8), FOUR(f, 12)
#elif LANES == 8
#define EACH_LANE(f) FOUR(f, 0), FOUR(f, 4)
#else
#define EACH_LANE(f) FOUR(f, 0)
#endif

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec lane_numbers(void) { return (vec){EACH_LANE()}; }
INLINE vec load(const float *p) { vec v; memcpy(&v, p, sizeof v); return v; }
INLINE void store(float *p, vec v) { memcpy(p, &v, sizeof v); }
#define BYTE(i) p[i]
INLINE vec load_bytes(const uint8_t *p) { return __builtin_convertvector((ints){EACH_LANE(BYTE)}, vec); }

INLINE vec truncated(vec x) { return __builtin_convertvector(__builtin_convertvector(x, ints), vec); }
INLINE bits as_bits(vec x) { return (bits)x; }
INLINE vec as_vec(bits x) { return (vec)x; }
INLINE bits greater(vec a, vec b) { return (bits)(a > b); }
INLINE bits equal(vec a, vec b) { return (bits)(a == b); }
INLINE vec keep(bits mask, vec x) { return (vec)(mask & (bits)x); }
INLINE vec choose(bits mask, vec a, vec b) { return (vec)((mask & (bits)a) | (~mask & (bits)b)); }

/* at_least and at_most pass a NaN in x through, so a diverged run cannot hide behind a ReLU. */
#ifdef X86
#include <immintrin.h>
INLINE vec at_least(vec x, vec low) { return X86(max)(low, x); }
INLINE vec at_most(vec x, vec high) { return X86(min)(high, x); }
INLINE vec root(vec x) { return X86(sqrt)(x); }
#else
#define ROOT(i) __builtin_sqrtf(x[i])
INLINE vec at_least(vec x, vec low) { return choose(greater(low, x), low, x); }
INLINE vec at_most(vec x, vec high) { return choose(greater(x, high), high, x); }
INLINE vec root(vec x) { return (vec){EACH_LANE(ROOT)}; }
#endif

/* A lane can hold a pair of 16-bit integers, or their 32-bit sum, which only these functions may compute with.
 * Instructions beyond the build's own are spelled out, and only a processor that has them gets there. */
#if defined(X86) && LANES > 4 && (__GNUC__ >= 11 || __clang_major__ >= 12) /* whose assemblers know both forms */
#include "cpu.h"
#define VNNI (LANES == 16 ? has_avx512_vnni() : has_avx_vnni())
#endif

INLINE vec splat_pair(const float *p) { uint32_t pair; memcpy(&pair, p, sizeof pair); return (vec)(pair + (bits){0}); }
INLINE vec sum_as_floats(vec sum) { return __builtin_convertvector((ints)sum, vec); }

/* Adding 1.5 * 2**23 rounds to a whole number, and leaves it in the low bits. */
INLINE vec rounded_pair(vec low, vec high, vec scale) {
    return (vec)(((bits)(low * scale + 12582912.f) & 0xffff) | (bits)(high * scale + 12582912.f) << 16);
}

INLINE vec add_pair_products(vec sum, vec a, vec b, const int vnni) {
#if defined(VNNI) && LANES == 16
    if (vnni) { __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); return sum; }
#elif defined(VNNI)
    if (vnni) { __asm__ volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b)); return sum; }
#endif
#if defined(X86) && LANES > 4
    vec products; /* in one statement, since a compiler would regroup integer sums until they spill */
    __asm__ volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
    return sum;
#elif defined(X86)
    __asm__ volatile("pmaddwd %2, %1\n\tpaddd %1, %0" : "+x"(sum), "+&x"(b) : "x"(a));
    return sum;
#else
    const bits low = (bits)(((ints)((bits)a << 16) >> 16) * ((ints)((bits)b << 16) >> 16));
    return (vec)((bits)sum + low + (bits)(((ints)a >> 16) * ((ints)b >> 16)));
#endif
}

#ifndef VNNI
#define VNNI 0
#endif
#ifdef X86
enum { MULTIPLIES_PAIRS = 1 };
#else
enum { MULTIPLIES_PAIRS = 0 }; /* so that integers are no faster than floats */
#endif

/* A lane can also hold a pair of bfloat16 numbers, for amx.h: neighbours among the lanes of two vectors, or one from
 * each vector. The portable code rounds as the instructions do, so that any machine can run the tests. */
#if defined(X86) && LANES == 16
#define IN_TURN(i) (i) + (((i) + LANES) << 16)
INLINE vec neighbours_paired(vec first, vec next) {
    __asm__("vcvtne2ps2bf16 %0, %1, %0" : "+v"(first) : "v"(next));
    return first;
}
INLINE vec paired(vec a, vec b) {
    vec both = neighbours_paired(a, b);
    __asm__("vpermw %0, %1, %0" : "+v"(both) : "v"((bits){EACH_LANE(IN_TURN)}));
    return both;
}
#else
INLINE bits rounded_half(vec x) { return ((bits)x + 0x7fff + ((bits)x >> 16 & 1)) >> 16; }
INLINE vec paired(vec a, vec b) { return (vec)(rounded_half(a) | rounded_half(b) << 16); }
#define EVEN(i) ((i) < LANES / 2 ? first : next)[2 * (i) % LANES]
#define ODD(i) ((i) < LANES / 2 ? first : next)[2 * (i) % LANES + 1]
INLINE vec neighbours_paired(vec first, vec next) { return paired((vec){EACH_LANE(EVEN)}, (vec){EACH_LANE(ODD)}); }
#endif

/* Lane i of the result is lane order[i] of x; only the low bits of an order count. */
#if defined(X86) && LANES == 16
INLINE vec reordered(vec x, bits order) { return _mm512_permutexvar_ps((__m512i)order, x); }
#elif defined(X86) && LANES == 8
INLINE vec reordered(vec x, bits order) { return _mm256_permutevar8x32_ps(x, (__m256i)order); }
#else
#define PICKED(i) x[order[i] % LANES]
INLINE vec reordered(vec x, bits order) { return (vec){EACH_LANE(PICKED)}; }
#endif

#ifdef __clang__
#define SHUFFLE(a, b, f) __builtin_shufflevector(a, b, EACH_LANE(f))
#else
#define SHUFFLE(a, b, f) __builtin_shuffle(a, b, (ints){EACH_LANE(f)})
#endif

#define ACROSS_1(i) ((i) ^ 1)
#define ACROSS_2(i) ((i) ^ 2)
#define ACROSS_4(i) (((i) ^ 4) % LANES)
#define ACROSS_8(i) (((i) ^ 8) % LANES)
INLINE float lane_sum(vec x) {
    if (LANES > 8) x += SHUFFLE(x, x, ACROSS_8);
    if (LANES > 4) x += SHUFFLE(x, x, ACROSS_4);
    x += SHUFFLE(x, x, ACROSS_2);
    x += SHUFFLE(x, x, ACROSS_1);
    return x[0];
}

/* Transpose LANES vectors in place: 4x4 blocks by two interleavings, then the blocks themselves. */
#define ZIP_LOW(i) ((i) / 4 * 4 + (i) % 4 / 2 + (i) % 2 * LANES)
#define ZIP_HIGH(i) (ZIP_LOW(i) + 2)
#define EVEN_4(i) ((i) & 4 ? (i) - 4 + LANES : (i))
#define ODD_4(i) ((EVEN_4(i) + 4) % (2 * LANES))
#define EVEN_8(i) ((i) & 8 ? (i) - 8 + LANES : (i))
#define ODD_8(i) ((EVEN_8(i) + 8) % (2 * LANES))
#define EXCHANGE(distance, low, high)                      \
    _Pragma("GCC unroll 16") for (int i = 0; i + distance < LANES; i++) \
        if (!(i & distance)) {                             \
            vec a = v[i], b = v[i + distance];             \
            v[i] = SHUFFLE(a, b, low);                     \
            v[i + distance] = SHUFFLE(a, b, high);         \
        }
INLINE void transpose(vec *v) {
    EXCHANGE(2, ZIP_LOW, ZIP_HIGH)
    EXCHANGE(1, ZIP_LOW, ZIP_HIGH)
    EXCHANGE(4, EVEN_4, ODD_4)
    EXCHANGE(8, EVEN_8, ODD_8)
}
