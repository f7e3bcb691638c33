"""The cases of ONNX's own test suite that tipe does not pass, and why."""

EXCLUDED = {
    "test_convtranspose_3d": "a transposed convolution has one or two axes",
    "training_mode|training_dropout(?!_zero_ratio$)": "a prediction may not be random, or use the batch's statistics",
    "dropout.*_mask|with_argmax": "only the first output is computed",
    "empty_set|empty_features|to_empty|allowzero_reordered|start_out_of_bounds|zero_size": "a tensor is empty",
    "resize.*(cubic|crop|antialias)": "resizing is nearest or linear",
}
