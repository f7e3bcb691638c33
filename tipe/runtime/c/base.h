#pragma once
/* The inference runtime. An image is stored as [row][column][channel], with its channels in the lanes of a vector.
 * Define TIPE_SCALAR to do without vectors. */
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("fp-contract=fast") /* which -std=c99 would turn off */
#endif

#if defined(__GNUC__)
#define INLINE static inline __attribute__((always_inline, unused))
#define ALIGNED __attribute__((aligned(64)))
#define USUALLY(condition) __builtin_expect(condition, 1)
#else
#define INLINE static inline
#define ALIGNED
#define USUALLY(condition) (condition)
#endif

#if defined(__clang__)
#define UNROLLED _Pragma("unroll")
#elif defined(__GNUC__) && __GNUC__ >= 8
#define UNROLLED _Pragma("GCC unroll 24")
#else
#define UNROLLED
#endif

/* One layer's constants. Each kernel says which of them it reads. */
typedef struct {
    const void *weights;
    const float *bias;
    const float *steps;
    const float *gains;
    const int32_t *table;
    int images, height, width, channels, out_height, out_width, outputs, groups;
    int kernel_height, kernel_width, stride_y, stride_x, dilation_y, dilation_x, top, left, bottom, right;
    int rows, length, inner, span, by_channel;
    int x_image, x_row, x_step, other_image, other_row, other_step, y_image, y_row;
    int x_zero, step_zero, y_zero, gives_bytes;
    int operation, function;
    float low, high, p, q, r;
} layer;

/* A kernel does the items from `first` up to `last`, in any order and on any thread with the same result. */
#define KERNEL(name) \
    static void name(const layer *l, const void *x_, const void *other_, void *y_, void *scratch_, int first, int last)

INLINE int smaller(int a, int b) { return a < b ? a : b; }
INLINE int larger(int a, int b) { return a > b ? a : b; }
INLINE int blocks(int count, int size) { return (count + size - 1) / size; }
