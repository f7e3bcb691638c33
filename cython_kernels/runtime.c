/* The inference runtime, compiled for one instruction set. It is a unit of its own, as it is in an export. */
#include "runtime.h"

#include "activation.h"
#include "arithmetic.h"
#include "arithmetic_int8.h"
#include "boxes.h"
#include "conv.h"
#include "conv_int8.h"
#include "depthwise.h"
#include "dequantize.h"
#include "gather.h"
#include "interpolate.h"
#include "lookup_int8.h"
#include "matmul.h"
#include "normalize.h"
#include "pad.h"
#include "pool.h"
#include "pool_int8.h"
#include "quantize.h"
#include "reduce.h"
#include "winograd.h"

#define NAMED(kernel) \
    if (!strcmp(name, #kernel)) return (runtime_kernel)kernel

runtime_kernel runtime_kernel_named(const char *name) {
    NAMED(activation);
    NAMED(arithmetic);
    NAMED(arithmetic_int8);
    NAMED(boxes);
    NAMED(conv);
    NAMED(conv_int8);
    NAMED(depthwise);
    NAMED(dequantize);
    NAMED(gather);
    NAMED(interpolate);
    NAMED(lookup_int8);
    NAMED(matmul);
    NAMED(normalize);
    NAMED(pad);
    NAMED(pool);
    NAMED(pool_int8);
    NAMED(quantize);
    NAMED(reduce);
    NAMED(winograd);
    return NULL;
}

size_t runtime_layer_bytes(void) { return sizeof(layer); }
