"""NVRTC needs no driver, so the source is compiled for each architecture on any machine."""

import re
from importlib import resources

import pytest

from sparsesync.kernels.cuda.source import HEADERS, KERNELS, OPTIONS, source


def compiler_log(code, options):
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(code.encode(), b"kernels.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
        nvrtc.nvrtcGetProgramLog(program, log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    return log.decode()


@pytest.mark.parametrize("width", [1, 2, 4, 8])
@pytest.mark.parametrize("architecture", [80, 90, 100, 120])
def test_every_kernel_compiles_with_nothing_in_local_memory(architecture, width):
    # CuPy adds -ftz=true. A hit in NVRTC's cache would leave no report.
    options = [
        *OPTIONS,
        "-ftz=true",
        "--no-cache",
        f"-arch=sm_{architecture}",
        "--ptxas-options=-v",
    ]
    log = compiler_log(source(width), options)
    assert "warning" not in log, log
    reports = dict(re.findall(r"Function properties for (\w+)\n\D*(.*)", log))
    clean = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
    assert reports == dict.fromkeys(KERNELS, clean)


def test_no_source_file_is_left_out():
    names = {path.name for path in resources.files("sparsesync.kernels.cuda").iterdir()}
    assert {name for name in names if name.endswith((".cu", ".cuh"))} == {
        *(f"{name}.cu" for name in KERNELS),
        *(f"{name}.cuh" for name in HEADERS),
    }
