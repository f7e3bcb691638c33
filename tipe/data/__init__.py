"""Data sets: `load` reads files or arrays into the splits of a `Data`, each of which is a `Dataset`."""

import lazy_loader

# __init__.pyi lists the public names. Each is imported on first use, which keeps start-up fast.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
