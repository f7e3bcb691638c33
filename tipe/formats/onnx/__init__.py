"""ONNX, in and out. These modules import `onnx`, which is slow, so they are loaded only when they are used."""

from collections.abc import Mapping, Sequence

InputShape = Sequence[int] | Mapping[str, Sequence[int]]
