#include "base.h"

/* Rescaling along one axis. An item is a line of `length` elements, `inner` apart. */
enum { SOFTMAX, LOG_SOFTMAX, L2_NORMALIZE, STANDARDIZE, LOCAL_RESPONSE_NORM };

KERNEL(normalize) {
    const ptrdiff_t step = l->inner, end = l->length * step;
    (void)other_, (void)scratch_;
    for (int item = first; item < last; item++) {
        const float *x = (const float *)x_ + item / step * end + item % step;
        float *y = (float *)y_ + item / step * end + item % step, peak = -INFINITY, total = 0;
        double sum = 0; /* a line may be a whole picture */
        if (l->operation == LOCAL_RESPONSE_NORM) { /* x / (r + p * the mean square of `span` neighbours) ^ q */
            for (int i = 0; i < l->length; i++) {
                total = 0;
                for (int k = larger(0, i - (l->span - 1) / 2); k < smaller(l->length, i + l->span / 2 + 1); k++)
                    total += x[k * step] * x[k * step];
                total = l->r + l->p * total / (float)l->span;
                y[i * step] = x[i * step] / (l->q == 0.75f ? sqrtf(total * sqrtf(total)) : powf(total, l->q));
            }
        } else if (l->operation == L2_NORMALIZE) {
            for (ptrdiff_t i = 0; i < end; i += step) sum += x[i] * x[i];
            total = fmaxf(sqrtf((float)sum), l->p);
            for (ptrdiff_t i = 0; i < end; i += step) y[i] = x[i] / total;
        } else if (l->operation == STANDARDIZE) {
            double squares = 0;
            for (ptrdiff_t i = 0; i < end; i += step) sum += x[i];
            const float mean = (float)(sum / l->length);
            for (ptrdiff_t i = 0; i < end; i += step) squares += (x[i] - mean) * (x[i] - mean);
            total = 1 / sqrtf((float)(squares / l->length) + l->p);
            for (ptrdiff_t i = 0; i < end; i += step) y[i] = (x[i] - mean) * total;
        } else {
            for (ptrdiff_t i = 0; i < end; i += step) peak = x[i] > peak ? x[i] : peak;
            for (ptrdiff_t i = 0; i < end; i += step) sum += y[i] = expf(x[i] - peak);
            total = (float)sum;
            for (ptrdiff_t i = 0; i < end; i += step)
                y[i] = l->operation == SOFTMAX ? y[i] / total : x[i] - peak - logf(total);
        }
    }
}
