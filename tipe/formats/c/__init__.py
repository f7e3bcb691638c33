"""A model as one C99 file and its header: the inference runtime's kernels, its weights, and their calls."""
