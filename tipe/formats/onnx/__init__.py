"""Imports, exports and inspects ONNX files.

`importer.py` reads a file into a graph, with the converters in `import_*.py`. `exporter.py` writes one, with the
functions in `export_*.py`. These modules import `onnx`, which is slow, so they are loaded only when they are used.
"""

from collections.abc import Mapping, Sequence

# A shape for a file's input, or one for each input by its name.
InputShape = Sequence[int] | Mapping[str, Sequence[int]]
