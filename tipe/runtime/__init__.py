"""The inference runtime: kernels in C with the channels in the lanes, and the one lowering of a graph to their calls.

`session` runs those calls in this process, and `tipe.formats.c` prints them.
"""
