# Calls of the inference runtime, whose kernels are the C files in tipe/runtime/c.

cdef extern from "runtime.h" nogil:
    ctypedef void (*runtime_kernel)(const void*, const void*, const void*, void*, void*, int, int) noexcept nogil
    runtime_kernel runtime_kernel_named(const char* name)
    size_t runtime_layer_bytes()


cdef class RuntimeCall(Kernel):
    """`layer` is the C struct, as an array. The caller keeps it, and all that it points to, alive."""

    cdef runtime_kernel kernel
    cdef const void* layer
    cdef const void* x
    cdef const void* other
    cdef void* y

    def __init__(self, str kernel, layer, x, other, y, index items, index grain, index scratch):
        self.kernel = runtime_kernel_named(kernel.encode())
        if not self.kernel or layer.nbytes != runtime_layer_bytes():
            raise ValueError(f"the compiled runtime does not match its source at {kernel!r}; build it again")
        self.layer, self.x, self.other, self.y = address(layer), floats(x, 1), floats(other, 1, True), floats(y, 1)
        self.items, self.grain, self.scratch = items, grain, scratch

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        self.kernel(self.layer, self.x, self.other, self.y, scratch, first, last)


cdef bint copy_finite(const void* source, bint is_bytes, float* target, index count) noexcept nogil:
    """Copy floats, or bytes divided by 255. False if one is NaN or infinite."""
    cdef uint32_t exponents = 0
    cdef index i
    if is_bytes:
        for i in range(count):
            target[i] = (<const uint8_t*>source)[i] / <float>255
        return True
    memcpy(target, source, count * sizeof(float))
    for i in range(count):
        exponents |= ((<uint32_t*>target)[i] & 0x7f800000U) + 0x00800000U  # only all ones carry into the sign
    return not exponents >> 31


cdef class RuntimeProgram:
    """Copies arrays to the `inputs`, runs the calls and copies the `outputs`, all in one call from Python."""

    cdef readonly object program
    cdef tuple inputs, outputs

    def __init__(self, program, inputs, outputs):
        self.program, self.outputs = program, tuple(outputs)
        self.inputs = tuple([(<size_t>address(target), target.size) for target in inputs])

    def run(self, pool, scratch, arrays):
        """The results, or None if the arrays are not finite. The caller keeps the inputs' memory alive."""
        cdef size_t target
        cdef index size, place
        for place in range(len(self.inputs)):
            array, (target, size) = arrays[place], self.inputs[place]
            if not copy_finite(batch_address(array, size), array.itemsize == 1, <float*>target, size):
                return None
        pool.run(self.program, scratch)
        return [output.copy() for output in self.outputs]
