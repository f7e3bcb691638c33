"""The inference runtime: C kernels for small batches, and the translation of a graph into calls of those kernels.

The engine puts a sample in each lane of a SIMD vector. The runtime puts a channel in each, so it is fast on a single
image. `session` runs its calls in this process, and `tipe.formats.c` prints them as C.

Terms used throughout this package:

- To *lower* a graph is to translate it into a list of kernel calls.
- The *arena* is the one block of memory that holds every activation.
- A *work item* is a piece of a kernel call that any thread can do, independently of the others.
- A kernel's *fields* are the members of the C struct `layer`, in c/base.h, through which it gets its sizes and weights.
- An *epilogue* is what a kernel applies to its result before storing it, such as an activation.
"""
