"""Runs the emulated CUDA kernels under the sanitizers, in a process that has them preloaded.

For a longer fuzz: `cd tests && python -m support.cuda_sanitized fuzz SEED ROUNDS`.
"""

import os
import subprocess
import sys
from pathlib import Path


def run(*arguments, **options):
    # Python itself has no C++ runtime for the sanitizer to intercept when it starts.
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(libraries),
        # The sanitizer's own stacks for locals know nothing of fibers.
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "support.cuda_sanitized", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, **options)


def main(task, *arguments):
    from support.cuda_cases import CASES, ONE_OF_EACH_WIDTH, check_fuzz
    from support.cuda_emulator import emulated_kernels

    kernels = emulated_kernels(1, sanitize=True, edit=arguments if task == "planted" else None)
    if task == "all":
        for case in CASES:
            print(case.__name__, flush=True)
            case(kernels, kernels.device)
    for dtype in ONE_OF_EACH_WIDTH[1:2] if task == "planted" else ONE_OF_EACH_WIDTH:
        print("fuzz", dtype, flush=True)
        check_fuzz(kernels, kernels.device, dtype, *map(int, arguments if task == "fuzz" else ()))
    print("passed")


if __name__ == "__main__":
    if "libasan" in os.environ.get("LD_PRELOAD", ""):
        main(*sys.argv[1:])
    else:
        sys.exit(run(*sys.argv[1:]).returncode)
