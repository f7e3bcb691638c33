# Several kernels as one, a few channels at a time. tipe/engine/chains.py says when.

cdef struct Link:  # the kernel's items go as [outer][channel][inner]
    void* kernel
    index outer, inner


cdef class Chain(Kernel):
    """`members` are (kernel, channels, items in a channel). An item is `step` channels, through them all."""

    cdef Link* links
    cdef index count, channels, step

    def __init__(self, members, index step):
        cdef Kernel kernel
        self.count, self.channels, self.step = len(members), members[0][1], step
        self.items = blocks(self.channels, step)
        links = []
        for kernel, channels, inner in members:
            if channels != self.channels or kernel.items % (channels * inner):
                raise ValueError(f"the items of {type(kernel).__name__} are not those of {self.channels} channels")
            links.append((<size_t><void*>kernel, kernel.items // (channels * inner), inner))
            self.scratch = max(self.scratch, kernel.scratch)
        self.links = <Link*>table(self, links)
        self.tables.append(members)

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef index item, i, outer, start, count
        cdef Link link
        for item in range(first, last):
            count = min(self.step, self.channels - item * self.step)
            for i in range(self.count):
                link = self.links[i]
                for outer in range(link.outer):
                    start = outer * self.channels + item * self.step
                    (<Kernel>link.kernel).run(start * link.inner, (start + count) * link.inner, scratch)
