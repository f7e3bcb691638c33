"""Builds the extensions: the thread pool, and the kernels once for each instruction set."""

import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("cython_kernels")
RUNTIME = Path("tipe/runtime/c")
STAGE = Path("build/cython")
FLAGS = ["-O3", "-g0", "-pthread", "-fno-math-errno", "-fno-strict-aliasing", "-fno-wrapv", "-ffp-contract=fast"]
FLAGS += ["-Wno-unused-function"]  # clang counts Cython's own helpers
DIRECTIVES = {"language_level": 3, "cdivision": True, "auto_pickle": False, "binding": False}

instruction_sets = {"baseline": []}
if platform.machine() in ("x86_64", "AMD64"):
    instruction_sets["avx2"] = ["-mavx2", "-mfma"]
    instruction_sets["avx512"] = ["-mavx512f", "-mavx512dq", "-mfma"]
if only := os.environ.get("TIPE_BUILD_ONLY"):  # for the sanitizers, under which each build takes minutes
    instruction_sets = {only: instruction_sets[only]}


def extension(name: str, sources: list[str], flags: list[str]) -> Extension:
    # Cython names a module after its file, so each build gets a copy under its own name.
    names = [f"{name}.pyx" if source.endswith(".pyx") else f"{name}_{source}" for source in sources]
    staged = [shutil.copy2(SOURCES / source, STAGE / "tipe" / own) for source, own in zip(sources, names, strict=True)]
    return Extension(
        f"tipe.{name}",
        list(map(str, staged)),
        include_dirs=[str(SOURCES), str(RUNTIME)],
        depends=[str(header) for folder in (SOURCES, RUNTIME) for header in folder.glob("*.h")],
        extra_compile_args=FLAGS + flags,
        extra_link_args=["-pthread"],
    )


def force_inlining(source: Path) -> None:
    """Cython has one macro for our inline functions and for its own helpers, some of which are recursive."""
    text, count = re.subn(
        r"static CYTHON_INLINE (?=[^(]*__pyx_f_4tipe_\d+_kernels)", "INLINE ", source.read_text("utf-8")
    )
    if count:
        source.write_text(text, "utf-8")


class BuildWithZig(build_ext):
    """The kernels use vector types that Microsoft's compiler lacks. Zig's clang has them, and pip installs it."""

    def run(self) -> None:
        for module in self.extensions:
            Path(self.get_ext_fullpath(module.name)).parent.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(self.build_extension, self.extensions))

    def build_extension(self, module: Extension) -> None:
        python = Path(sys.base_prefix, "libs", "python{}{}.lib".format(*sys.version_info))
        folders = [f"-I{folder}" for folder in [*module.include_dirs, sysconfig.get_path("include")]]
        zig = [sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu", "-O2"]
        with tempfile.TemporaryDirectory() as work:  # Zig writes other files beside the library
            objects, built = [Path(work, f"{Path(source).stem}.obj") for source in module.sources], Path(work, "m.pyd")
            for source, target in zip(module.sources, objects, strict=True):
                options = [*module.extra_compile_args, "-DMS_WIN64", *folders]
                subprocess.run([*zig, *options, "-c", source, "-o", target], check=True)
            # With those options, it would build its C library anew for each instruction set.
            subprocess.run([*zig, "-shared", *objects, python, "-lpthread", "-o", built], check=True)
            shutil.copy(built, self.get_ext_fullpath(module.name))


(STAGE / "tipe").mkdir(parents=True, exist_ok=True)
shutil.copy2(SOURCES / "_pool.pxd", STAGE / "tipe")
extensions = [
    extension(f"_kernels_{isa}", ["kernels.pyx", "runtime.c"], flags)
    for isa, flags in reversed(instruction_sets.items())
]
extensions.append(extension("_pool", ["_pool.pyx"], []))
modules = cythonize(extensions, include_path=[str(STAGE), str(SOURCES)], compiler_directives=DIRECTIVES)
for module in modules:
    force_inlining(Path(module.sources[0]))
setup(
    ext_modules=modules,
    cmdclass={"build_ext": BuildWithZig if os.name == "nt" else build_ext},
    options={"build_ext": {"parallel": os.cpu_count()}},
)
