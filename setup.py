"""Builds the host kernels. Everything else about the package is in pyproject.toml."""

import os
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

HOST = Path("src/sparsesync/kernels/host")


def files(*patterns):
    return sorted(str(path) for pattern in patterns for path in HOST.glob(pattern))


class AtomicBuild(build_ext):
    """Renames an in-place build over the old one, so that no process loads half a library."""

    def copy_file(self, infile, outfile, *args, **kwargs):
        partial = f"{outfile}.{os.getpid()}.so"
        _, copied = super().copy_file(infile, partial, *args, **kwargs)
        os.replace(partial, outfile)
        return outfile, copied


setup(
    ext_modules=[
        Extension(
            "sparsesync.kernels.host._native",
            sources=files("*.cpp"),
            depends=files("*.h", "*.inc"),
            language="c++",
            # No -march: each instruction set is turned on in its own file, and chosen at run time.
            extra_compile_args=[
                "-std=c++17",
                "-O3",
                "-g0",
                "-fno-wrapv",
                "-fno-tree-slp-vectorize",  # it pairs the digest's two sums, at a loss
                "-fno-strict-aliasing",
                "-fvisibility=hidden",
                "-pthread",
            ],
            extra_link_args=["-pthread"],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": AtomicBuild},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
