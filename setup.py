"""Build the C kernel. Everything else about the package is in pyproject.toml."""

import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("src/loadstone/media/kernel/c")
# Free-threaded Python has no stable ABI.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")


class BuildKernel(build_ext):
    def build_extension(self, extension):
        # No -march: the kernel picks its instruction set when it runs.
        is_msvc = self.compiler.compiler_type == "msvc"
        extension.extra_compile_args = ["/std:c11"] if is_msvc else ["-std=c11", "-O3", "-fvisibility=hidden"]
        super().build_extension(extension)


setup(
    ext_modules=[
        Extension(
            "loadstone.media.kernel._native",
            sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
            depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE_ABI else [],
            py_limited_api=STABLE_ABI,
            optional=True,  # With no compiler, the install goes on and uses the NumPy version.
        )
    ],
    cmdclass={"build_ext": BuildKernel},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
