/* The inference runtime, compiled for one instruction set. It is a unit of its own, as it is in an export. */
#include "runtime.h"

#if defined(__AVX2__) && (__GNUC__ >= 11 || __clang_major__ >= 12) /* whose assemblers know both forms */
#include "cpu.h"
static int has_vnni;
#define HAS_VNNI has_vnni
#endif

#include "activation.h"
#include "arithmetic.h"
#include "boxes.h"
#include "conv.h"
#include "conv_int8.h"
#include "depthwise.h"
#include "depthwise_int8.h"
#include "dequantize.h"
#include "gather.h"
#include "interpolate.h"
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
#if defined(WIDE_X86) && defined(has_avx_vnni)
    static int is_asked;
    if (!is_asked++) has_vnni = LANES == 16 ? has_avx512_vnni() : has_avx_vnni();
#endif
    NAMED(activation);
    NAMED(arithmetic);
    NAMED(boxes);
    NAMED(conv);
    NAMED(conv_int8);
    NAMED(depthwise);
    NAMED(depthwise_int8);
    NAMED(dequantize);
    NAMED(gather);
    NAMED(interpolate);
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
