#include "base.h"

/* Moves elements: y[row][i] = x[table[row] + table[rows + i]], or `p` where either entry is negative.
 * With an `x_step` of 1 a row's elements lie together, and only the rows are in the table. An item is a row. */
KERNEL(gather) {
    const int32_t *columns = l->table + l->rows;
    const int length = l->length;
    const float fill = l->p;
    (void)other_, (void)scratch_;
    for (int item = first; item < last; item++) {
        const int image = item / l->rows, row = item % l->rows, start = l->table[row];
        const float *x = (const float *)x_ + (ptrdiff_t)image * l->x_image + larger(start, 0);
        float *y = (float *)y_ + (ptrdiff_t)image * l->y_image + (ptrdiff_t)row * l->y_row + l->left;
        if (start < 0) {
            for (int i = 0; i < length; i++) y[i] = fill;
        } else if (l->x_step) {
            memcpy(y, x, length * sizeof(float));
        } else {
            for (int i = 0; i < length; i++) y[i] = columns[i] < 0 ? fill : x[columns[i]];
        }
    }
}
