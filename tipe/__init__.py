"""Train convolutional networks on a CPU: fast, repeatable bit for bit, with ONNX in and out."""

import lazy_loader

from tipe.support.version import __version__ as __version__

# __init__.pyi lists the public names. Each is imported on first use, which keeps start-up fast.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
