"""ONNX in and out. Importing this package imports `onnx`, so the rest of tipe does so only when it must."""
