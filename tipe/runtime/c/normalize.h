#include "vector.h"

/* Rescaling along one axis. An item is a line of `length` elements, `inner` apart. */
enum { SOFTMAX, LOG_SOFTMAX, L2_NORMALIZE, STANDARDIZE, LOCAL_RESPONSE_NORM };

/* The sum of a line's differences from `mean`, or of their squares. */
INLINE double moment(const float *x, int length, ptrdiff_t step, float mean, const int is_squared) {
    double sum = 0; /* a line may be a whole image */
    int i = 0;
    while (step == 1 && i + LANES <= length) {
        vec part = splat(0);
        float lanes[LANES];
        for (int k = 0; k < LONGEST_PART && i + LANES <= length; k++, i += LANES)
            part += (load(x + i) - mean) * (is_squared ? load(x + i) - mean : splat(1));
        store(lanes, part, LANES);
        UNROLLED for (int lane = LANES - 1; lane > 0; lane--) lanes[lane & (lane - 1)] += lanes[lane]; /* as a tree */
        sum += lanes[0];
    }
    for (; i < length; i++) sum += (x[i * step] - mean) * (is_squared ? x[i * step] - mean : 1);
    return sum;
}

KERNEL(normalize) {
    const ptrdiff_t step = l->inner, end = l->length * step;
    (void)other_, (void)scratch_;
    for (int item = first; item < last; item++) {
        const float *x = (const float *)x_ + item / step * end + item % step;
        float *y = (float *)y_ + item / step * end + item % step, peak = -INFINITY, total = 0;
        double sum = 0;
        if (l->operation == LOCAL_RESPONSE_NORM) { /* x / (r + p * the mean square of `span` neighbours) ^ q */
            for (int i = 0; i < l->length; i++) {
                total = 0;
                for (int k = larger(0, i - (l->span - 1) / 2); k < smaller(l->length, i + l->span / 2 + 1); k++)
                    total += x[k * step] * x[k * step];
                total = l->r + l->p * total / (float)l->span;
                y[i * step] = x[i * step] / (l->q == 0.75f ? sqrtf(total * sqrtf(total)) : powf(total, l->q));
            }
        } else if (l->operation == L2_NORMALIZE) {
            total = fmaxf(sqrtf((float)moment(x, l->length, step, 0, 1)), l->p);
            for (ptrdiff_t i = 0; i < end; i += step) y[i] = x[i] / total;
        } else if (l->operation == STANDARDIZE) {
            const float mean = (float)(x[0] + moment(x, l->length, step, x[0], 0) / l->length);
            total = 1 / sqrtf((float)(moment(x, l->length, step, mean, 1) / l->length) + l->p);
            for (int i = 0; step == 1 && i < end; i += LANES) store(y + i, (load(x + i) - mean) * total, (int)end - i);
            for (ptrdiff_t i = 0; step > 1 && i < end; i += step) y[i] = (x[i] - mean) * total;
        } else {
            for (ptrdiff_t i = 0; i < end; i += step) peak = x[i] > peak ? x[i] : peak;
            for (ptrdiff_t i = 0; i < end; i += step) sum += y[i] = expf(x[i] - peak);
            total = (float)sum;
            for (ptrdiff_t i = 0; i < end; i += step)
                y[i] = l->operation == SOFTMAX ? y[i] / total : x[i] - peak - logf(total);
        }
    }
}
