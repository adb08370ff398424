"""Build the pixel kernel, the casts and the pickle machine. Everything else is in pyproject.toml."""

import os
import runpy
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("src/loadstone/media/kernel/c")
LOOPS = Path("src/loadstone/pickles/compiled")
# Free-threaded Python has no stable ABI.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")

OPTIONS = {
    "define_macros": [("Py_LIMITED_API", "0x030B0000")] if STABLE_ABI else [],
    "py_limited_api": STABLE_ABI,
    "optional": True,  # With no compiler, the install goes on and uses the NumPy and Python forms.
}


def pickle_loops():
    try:
        from Cython.Build import cythonize
    except ImportError:  # only in a build without isolation
        return []
    loader = runpy.run_path(str(LOOPS / "loader.py"))
    package = "loadstone.pickles.compiled"
    extensions = cythonize(
        [
            Extension(f"{package}.{name}", [f"{LOOPS.as_posix()}/{name}.py"], **OPTIONS)
            for name in loader["MODULES"]
        ],
        build_dir="build/cython",
        include_path=["src"],
        force=True,
        quiet=True,
        # The types are in the .pxd files. Read as a type, a `dict` annotation would reject an OrderedDict.
        compiler_directives={"language_level": 3, "annotation_typing": False, "boundscheck": True},
    )
    for extension in extensions:
        extension.name = extension.name.replace(package, f"{package}.{loader['folder_for'](LOOPS).name}")
        extension.optional, extension.py_limited_api = True, STABLE_ABI
    return extensions


class BuildExtensions(build_ext):
    def build_extension(self, extension):
        # No -march: the kernel picks its instruction set when it runs.
        is_msvc = self.compiler.compiler_type == "msvc"
        flags = ["-std=c11", "-O3", "-fvisibility=hidden", "-fno-math-errno"]
        extension.extra_compile_args = ["/std:c11"] if is_msvc else flags
        if extension.name.startswith("loadstone.pickles"):
            extension.extra_compile_args = [] if is_msvc else ["-O2", "-g0"]
        super().build_extension(extension)

    def copy_extensions_to_source(self):
        for extension in self.extensions:
            Path("src", *extension.name.split(".")[:-1]).mkdir(exist_ok=True)
        super().copy_extensions_to_source()


setup(
    ext_modules=[
        Extension(
            "loadstone.media.kernel._native",
            sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
            depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
            libraries=[] if os.name == "nt" else ["m"],
            **OPTIONS,
        ),
        Extension("loadstone.tensors._loops", sources=["src/loadstone/tensors/c/loops.c"], **OPTIONS),
        *pickle_loops(),
    ],
    cmdclass={"build_ext": BuildExtensions},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
