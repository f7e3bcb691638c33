#include "base.h"

/* A detector's finished boxes. x has a logit for each of `channels` classes and each cell, and `other` the logarithms
 * of four distances; both are [channel][row][column]. y gets `length` rows. An item is a sample. */
enum { BOX_LEFT, BOX_TOP, BOX_RIGHT, BOX_BOTTOM, BOX_SCORE, BOX_CLASS, BOX_SIZE };

INLINE int is_peak(const layer *l, const float *map, int row, int column) {
    for (int i = larger(0, row - 1); i < smaller(l->height, row + 2); i++) {
        for (int j = larger(0, column - 1); j < smaller(l->width, column + 2); j++) {
            if (map[i * l->width + j] > map[row * l->width + column]) return 0;
        }
    }
    return 1;
}

/* The peaks above `low` in falling order, each as its logit and its place. Returns how many there are. */
INLINE int best_peaks(const layer *l, const float *x, float *y) {
    const int cells = l->height * l->width;
    int count = 0;
    for (int place = 0; place < l->channels * cells; place++) {
        const float least = count < l->length ? l->low : y[(count - 1) * BOX_SIZE + BOX_SCORE];
        if (!(x[place] > least) || !is_peak(l, x + place / cells * cells, place % cells / l->width, place % l->width))
            continue;
        float *row = y + (count < l->length ? count++ : count - 1) * BOX_SIZE;
        for (; row > y && row[BOX_SCORE - BOX_SIZE] < x[place]; row -= BOX_SIZE)
            row[BOX_SCORE] = row[BOX_SCORE - BOX_SIZE], row[BOX_CLASS] = row[BOX_CLASS - BOX_SIZE];
        row[BOX_SCORE] = x[place], row[BOX_CLASS] = (float)place;
    }
    return count;
}

INLINE float box_area(const float *box) { return (box[BOX_RIGHT] - box[BOX_LEFT]) * (box[BOX_BOTTOM] - box[BOX_TOP]); }

INLINE int overlaps(const float *a, const float *b, float most) {
    const float shared = fmaxf(0, fminf(a[BOX_RIGHT], b[BOX_RIGHT]) - fmaxf(a[BOX_LEFT], b[BOX_LEFT])) *
                         fmaxf(0, fminf(a[BOX_BOTTOM], b[BOX_BOTTOM]) - fmaxf(a[BOX_TOP], b[BOX_TOP]));
    return shared > most * (box_area(a) + box_area(b) - shared);
}

KERNEL(boxes) {
    const int cells = l->height * l->width;
    (void)scratch_;
    for (int item = first; item < last; item++) {
        const float *distances = (const float *)other_ + (ptrdiff_t)item * 4 * cells;
        float *y = (float *)y_ + (ptrdiff_t)item * l->length * BOX_SIZE;
        const int count = best_peaks(l, (const float *)x_ + (ptrdiff_t)item * l->channels * cells, y);
        int kept = 0;
        for (float *box = y; box < y + count * BOX_SIZE; box += BOX_SIZE) {
            const int place = (int)box[BOX_CLASS], cell = place % cells;
            for (int side = 0; side < 4; side++) {
                const float middle = (float)(side % 2 ? cell / l->width : cell % l->width) + 0.5f;
                const float reach = expf(fminf(distances[side * cells + cell], l->high));
                const float end = (float)(side % 2 ? l->height : l->width);
                box[side] = (float)l->stride_x * fminf(fmaxf(side < 2 ? middle - reach : middle + reach, 0), end);
            }
            box[BOX_SCORE] = 1 / (1 + expf(-box[BOX_SCORE])), box[BOX_CLASS] = (float)(place / cells);
        }
        for (int i = count - 1; i > 0; i--) {
            for (int j = 0; j < i; j++) {
                if (l->by_channel && y[i * BOX_SIZE + BOX_CLASS] != y[j * BOX_SIZE + BOX_CLASS]) continue;
                if (overlaps(y + i * BOX_SIZE, y + j * BOX_SIZE, l->p)) y[i * BOX_SIZE + BOX_SCORE] = 0;
            }
        }
        for (const float *box = y; box < y + count * BOX_SIZE; box += BOX_SIZE) {
            for (int i = 0, size = box[BOX_SCORE] > 0 ? BOX_SIZE : 0; i < size; i++) y[kept++] = box[i];
        }
        while (kept < l->length * BOX_SIZE) y[kept++] = 0;
    }
}
