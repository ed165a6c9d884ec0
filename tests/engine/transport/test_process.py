"""The real wheels side by side in one process, beside preloaded libraries, and across a fork."""

import ctypes.util
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sparsesync.engine.transport.nixl import apart
from sparsesync.engine.transport.nixl import library as nixl
from support import beside_ucx
from support.lanes import child, hear
from support.sysfs import add_adapter

WHEEL = Path(importlib.util.find_spec("libucx").origin).parent / "lib"


def compiled(source, path):
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path, f"-Wl,-soname,{path.name}"]
    subprocess.run(command, input=source.encode(), check=True)
    return str(path)


async def outcome(function, *arguments):
    with child(function, *arguments) as (_, pipe):
        return await hear(pipe)


@pytest.mark.parametrize(
    "order", [beside_ucx.after_an_engines_nixl, beside_ucx.before_an_engines_nixl]
)
async def test_the_first_copy_of_ucx_still_hears_of_freed_memory(order, tmp_path):
    ear = compiled(beside_ucx.EAR, tmp_path / "ear.so")
    assert await outcome(order, ear) == ([True, True], True, "engine")


async def test_the_rest_of_ucx_comes_from_where_its_lowest_library_did(tmp_path):
    """NGC's torch loads HPC-X's libucs alone. A copy of the wheel's build stands for HPC-X."""
    for library in WHEEL.glob("libuc[mpst].so.0"):
        shutil.copy(library, tmp_path)
    found = await outcome(beside_ucx.after_a_lone_libucs, tmp_path)
    assert found == (True, tmp_path, {tmp_path})


async def test_a_ucx_that_the_application_imported_is_not_loaded_again():
    assert await outcome(beside_ucx.after_the_applications_ucxx) == (True, 1)


@pytest.mark.parametrize(
    ("names", "before"),
    [(["libucs"], beside_ucx.pretend_efa), (["libucs", "libuct", "libucp"], None)],
)
async def test_nixl_keeps_to_its_own_ucx_beside_one_that_all_libraries_see(names, before):
    found = await outcome(beside_ucx.nixl_beside_a_global_ucx, WHEEL, names, before)
    works, parts, has_own_verbs = found
    assert works == [True] * 3
    assert parts == beside_ucx.components(nixl.load().ucx.ucp) and {"ib", "cma"} <= set(parts)
    assert has_own_verbs == (before is None or ctypes.util.find_library("ibverbs") is None)


async def test_nixl_is_refused_once_it_has_been_loaded_against_the_other_ucx():
    before = beside_ucx.load_nixl_in_the_usual_way
    message = await outcome(beside_ucx.nixl_beside_a_global_ucx, WHEEL, ["libucs"], before)
    assert (
        "cannot run beside" in message
        and "already loaded" in message
        and 'transport="ucx"' in message
    )


def test_nixl_cannot_be_kept_apart_where_malloc_is_replaced(tmp_path):
    source = """void *__libc_memalign(long, long);
    int posix_memalign(void **p, long a, long n) { return !(*p = __libc_memalign(a, n)); }"""
    environ = {**os.environ, "LD_PRELOAD": compiled(source, tmp_path / "malloc.so")}
    ask = f"from {apart.__name__} import Path, obstacle; print(obstacle(Path()))"
    said = subprocess.run([sys.executable, "-c", ask], env=environ, capture_output=True, check=True)
    assert said.stdout == b"malloc has been replaced\n"


async def test_a_ucx_with_verbs_is_not_started_after_nixl_and_auto_takes_nixl(tmp_path):
    for library in WHEEL.glob("libuc[mpst].so.0"):
        shutil.copy(library, tmp_path)
    (tmp_path / "ucx").mkdir()
    (tmp_path / "ucx/libuct_ib.so.0").touch()
    add_adapter(tmp_path / "sys", "mlx5_0")
    names, obstacle = await outcome(
        beside_ucx.ucx_with_verbs_after_nixl, tmp_path, tmp_path / "sys"
    )
    assert names == ["nixl"] and "cannot use RDMA once that from" in obstacle


async def test_a_loaded_ucx_that_cannot_serve_is_named_with_a_remedy(tmp_path):
    compiled("int old;", tmp_path / "libucs.so.0")
    message = await outcome(beside_ucx.after_a_lone_libucs, tmp_path)
    assert f"already loaded UCX from {tmp_path}" in message and "LD_LIBRARY_PATH" in message


async def test_a_child_forked_after_ucx_started_is_told_so():
    errors = await outcome(beside_ucx.fork_after_ucx)
    assert len(errors) == 2 and all("was forked" in error for error in errors)
