# Every kernel family in one module, which is compiled once for each instruction set.
#
# An activation is stored as [bundle][element] of `vec`, a bundle being LANES samples, one in each
# lane. Buffers are 64-byte aligned. A kernel checks their sizes when it is made, and then trusts them.

include "common.pyx"
include "maths.pyx"
include "batch.pyx"
include "augment.pyx"
include "activation.pyx"
include "random.pyx"
include "epilogue.pyx"
include "product.pyx"
include "amx.pyx"
include "weight_gradient.pyx"
include "winograd.pyx"
include "depthwise.pyx"
include "pooling.pyx"
include "batch_norm.pyx"
include "normalization.pyx"
include "arithmetic.pyx"
include "movement.pyx"
include "across_batch.pyx"
include "chain.pyx"
include "weights.pyx"
include "loss.pyx"
include "box_loss.pyx"
include "optimizer.pyx"
include "inference.pyx"
