"""From C to WebAssembly, with whichever compiler is installed."""

import importlib.util
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tipe.errors import FormatError

INCLUDE = Path(__file__).with_name("include")
# With clang 14, the longer code of -O3 runs a fifth slower.
OPTIONS = ["-O2", "-msimd128", "-mbulk-memory", "-nostdlib", "-s", "-Wl,--no-entry", f"-I{INCLUDE}"]


def commands() -> Iterator[list[str]]:
    if shutil.which("clang"):
        yield ["clang", "--target=wasm32"]
    if importlib.util.find_spec("ziglang"):
        yield [sys.executable, "-m", "ziglang", "cc", "-target", "wasm32-freestanding"]


def compiled(code: str) -> bytes:
    """A clang may lack the target or its linker, as Apple's does; only trying tells."""
    failure = ""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.c").write_text(code, "utf-8")
        for command in commands():
            done = subprocess.run(
                [*command, *OPTIONS, "model.c", "-o", "model.wasm"], cwd=folder, capture_output=True, text=True
            )
            if not done.returncode:
                return Path(folder, "model.wasm").read_bytes()
            failure = f"\n`{' '.join(command)}` failed: {done.stderr.strip()[:500]}"
    raise FormatError(f"a web export needs a C compiler for WebAssembly. Install one: pip install ziglang{failure}")
