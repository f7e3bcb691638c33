"""Imports the compiled thread pool and its types, or explains how to build them if they are missing."""

try:
    from tipe._pool import Clock, Pace, Program, ThreadPool, instruction_sets
except ModuleNotFoundError:
    raise ImportError(
        "tipe's kernels are not built. In the checkout, run `make build` and then use .venv/bin/python, "
        "or run `pip install -e .` for this Python."
    ) from None

__all__ = ["Clock", "Pace", "Program", "ThreadPool", "instruction_sets"]
