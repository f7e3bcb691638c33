"""Exports a model as one C99 file and its header, with the inference kernels, the weights, and the kernel calls."""
