#pragma once
#include "base.h"

/* Functions of two elements. Each operand has its own strides, by image, row and element, which are 0 to broadcast. */
enum { ADD, SUB, MUL, DIV, MAX, MIN, P_RELU, POW, GREATER, EQUAL, KEEP };

INLINE ptrdiff_t x_start(const layer *l, int row) {
    return (ptrdiff_t)(row / l->rows) * l->x_image + (ptrdiff_t)(row % l->rows) * l->x_row;
}

INLINE ptrdiff_t other_start(const layer *l, int row) {
    return (ptrdiff_t)(row / l->rows) * l->other_image + (ptrdiff_t)(row % l->rows) * l->other_row;
}
