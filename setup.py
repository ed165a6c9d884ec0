"""Builds the host kernels. Everything else about the package is in pyproject.toml."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

HOST = Path("src/sparsesync/kernels/host")


def files(*patterns):
    return sorted(str(path) for pattern in patterns for path in HOST.glob(pattern))


class Build(build_ext):
    def build_extension(self, extension):
        """Compiles the files side by side, which setuptools does only for whole extensions."""
        compile_files = self.compiler.compile

        def compile_each(sources, **options):
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                objects = pool.map(lambda source: compile_files([source], **options), sources)
                return [path for (path,) in objects]

        self.compiler.compile = compile_each
        super().build_extension(extension)

    def copy_file(self, infile, outfile, *args, **kwargs):
        """Renames an in-place build over the old one, so that no process loads half a library."""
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
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
