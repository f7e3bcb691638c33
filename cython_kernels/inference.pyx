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


cdef struct Port:  # an input or an output
    char* batch
    index itemsize
    float* place  # in the arena
    index size


cdef class RuntimeRepeats(Kernel):
    """A whole program as each item, on its part of the `arrays`, with the thread's scratch memory as its arena.

    Nothing then passes from core to core. The caller keeps the program and its arena alive.
    """

    cdef const index* calls
    cdef const Port* ports
    cdef const char* arena
    cdef index count, inputs, outputs, arena_bytes
    cdef readonly bint finite
    cdef readonly list results

    def __init__(self, RuntimeProgram whole, arena, arrays, index repeats):
        self.items, self.finite = repeats, True
        self.arena, self.arena_bytes = <char*>address(arena), blocks(arena.nbytes, 64) * 64
        self.scratch = self.arena_bytes + whole.program.scratch
        self.count, self.inputs, self.outputs = len(whole.program.kernels), len(whole.inputs), len(whole.outputs)
        self.calls = table(self, [<size_t><void*>call for call in whole.program.kernels])
        self.results = [np.empty((repeats * len(y), *y.shape[1:]), np.float32) for y in whole.outputs]
        ports = []
        for array, (place, size) in zip(arrays, whole.inputs):
            ports.append((<size_t>batch_address(array, repeats * size), array.itemsize, place, size))
        for array, y in zip(self.results, whole.outputs):
            ports.append((<size_t>address(array), array.itemsize, <size_t>address(y), y.size))
        self.ports = <const Port*>table(self, ports)

    cdef inline void* moved(self, const void* place, void* scratch) noexcept nogil:
        """The same place in this thread's arena; a constant stays where it is."""
        cdef size_t offset = <size_t>place - <size_t>self.arena
        return <char*>scratch + offset if offset < <size_t>self.arena_bytes else <void*>place

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef index item, i
        cdef Port port
        cdef void* call
        for item in range(first, last):
            for i in range(self.inputs):
                port = self.ports[i]
                if not copy_finite(port.batch + item * port.size * port.itemsize, port.itemsize == 1,
                                   <float*>self.moved(port.place, scratch), port.size):
                    self.finite = False
            for i in range(self.count):
                call = <void*>self.calls[i]
                (<RuntimeCall>call).kernel(
                    (<RuntimeCall>call).layer, self.moved((<RuntimeCall>call).x, scratch),
                    self.moved((<RuntimeCall>call).other, scratch), self.moved((<RuntimeCall>call).y, scratch),
                    <char*>scratch + self.arena_bytes, 0, (<RuntimeCall>call).items)
            for i in range(self.inputs, self.inputs + self.outputs):
                port = self.ports[i]
                memcpy(<float*>port.batch + item * port.size, self.moved(port.place, scratch), 4 * port.size)
