#include "base.h"

/* Any function of one byte, as its 256 results in `weights`. An item is an element. */
KERNEL(lookup_int8) {
    (void)other_, (void)scratch_;
    for (int i = first; i < last; i++) ((int8_t *)y_)[i] = ((const int8_t *)l->weights)[((const int8_t *)x_)[i] + 128];
}
