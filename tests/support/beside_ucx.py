"""Ways of sharing a process with UCX. Each needs a fresh child, which must be able to import it."""

import asyncio
import ctypes
import importlib
import mmap
import multiprocessing
import os

import torch
import uvloop

from sparsesync.control.errors import TransportError
from sparsesync.engine.transport import select
from sparsesync.engine.transport.nixl import library as nixl
from sparsesync.engine.transport.ucx import driver, library, process
from sparsesync.engine.transport.ucx.fabric import rdma_ports
from support.lanes import blank, join, pattern, transport_of

#: Counts the ranges that a copy of UCX is told have gone, as its registration cache would be.
EAR = """
void *wanted; int heard;
void hear(int type, void **event, void *unused) { heard += event[0] == wanted; }
"""
_VM_UNMAPPED = 1 << 17


async def carries(kind, sent):
    async with transport_of(kind) as publisher, transport_of(kind) as subscriber:
        sender, receiver = await join(publisher, subscriber)
        received = blank(len(sent))
        await asyncio.gather(sender.send(sent), receiver.receive(received))
    return torch.equal(sent, received)


def listen_to(libucm, ear):
    ear = ctypes.CDLL(ear)
    assert ctypes.CDLL(libucm).ucm_set_event_handler(_VM_UNMAPPED, 0, ear.hear, None) & 0xFF == 0
    return ctypes.c_void_p.in_dll(ear, "wanted"), ctypes.c_int.in_dll(ear, "heard")


def start_nixl_as_an_engine_does():
    package = __import__(nixl.find_package().name)
    return package.nixl_agent("engine", package.nixl_agent_config(enable_prog_thread=False))


async def after_an_engines_nixl(pipe, ear):
    agent = start_nixl_as_an_engine_does()
    (theirs,) = process.loaded("libucm")
    wanted, heard = listen_to(str(theirs), ear)
    works = [await carries(kind, pattern(1 << 20)) for kind in ("ucx-shm", "nixl-shm")]
    memory = mmap.mmap(-1, 1 << 20)
    wanted.value = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    heard.value = 0
    memory.close()
    pipe.send((works, heard.value > 0, agent.name))


async def before_an_engines_nixl(pipe, ear):
    driver.load()
    wanted, heard = listen_to("libucm.so.0", ear)
    agent = start_nixl_as_an_engine_does()
    sent = pattern(1 << 20)
    works = [await carries(kind, sent) for kind in ("ucx-shm", "nixl-shm")]
    wanted.value, heard.value = sent.data_ptr(), 0
    del sent
    pipe.send((works, heard.value > 0, agent.name))


async def after_a_lone_libucs(pipe, folder):
    ctypes.CDLL(f"{folder}/libucs.so.0", ctypes.RTLD_GLOBAL)
    try:
        works = await carries("ucx-shm", pattern(9000))
    except TransportError as error:
        pipe.send(str(error))
    else:
        pipe.send((works, library.loaded_folder(), {p.parent for p in process.loaded("libucp")}))


async def nixl_beside_a_global_ucx(pipe, folder, names, before=None):
    """Sends whether each kind worked, the parts of NIXL's UCX, and whether its verbs loaded."""
    for name in names:
        ctypes.CDLL(f"{folder}/{name}.so.0", ctypes.RTLD_GLOBAL)
    if before:
        before()
    try:
        kinds = "nixl-shm", "ucx-shm", "nixl-tcp"
        works = [await carries(kind, pattern(1 << 20)) for kind in kinds]
    except TransportError as error:
        pipe.send(str(error))
    else:
        assert not {"NIXL_UCX_DEEPBIND", "UCX_MODULES"} & set(os.environ)
        has_own_verbs = any("-" in path.name for path in process.loaded("libibverbs"))
        pipe.send((works, components(nixl.load().ucx.ucp), has_own_verbs))


def components(ucx):
    """The names of the parts that have registered with a copy of UCX."""
    found, count = ctypes.POINTER(ctypes.c_char_p)(), ctypes.c_uint()
    ucx.uct_query_components(ctypes.byref(found), ctypes.byref(count))
    return sorted(name.decode() for name in found[: count.value])


def load_nixl_in_the_usual_way():
    (path,) = nixl.find_package().parent.glob("nixl_cu*.libs/libucs-*")
    ctypes.CDLL(str(path))


def pretend_efa():
    nixl._needs_system_verbs = lambda: True


async def ucx_with_verbs_after_nixl(pipe, prefix, sysfs):
    await carries("nixl-shm", pattern(8))
    os.environ[library.PREFIX_VARIABLE] = str(prefix)
    library.rdma_ports = select.rdma_ports = lambda: rdma_ports(sysfs)
    selection = await select.select("auto", None, torch.device("cpu"))
    pipe.send((list(selection.drivers), selection.rdma.obstacle))


async def after_the_applications_ucxx(pipe):
    importlib.import_module("ucxx._lib.libucxx")
    works = await carries("ucx-shm", pattern(9000))
    pipe.send((works, len(process.loaded("libucs"))))


async def fork_after_ucx(pipe):
    def in_the_child():
        errors = []
        for kind in "ucx-shm", "nixl-shm":
            try:
                uvloop.run(carries(kind, pattern(8)))
            except TransportError as error:
                errors.append(str(error))
        pipe.send(errors)

    async with transport_of("ucx-shm"):
        forked = multiprocessing.get_context("fork").Process(target=in_the_child, daemon=True)
        await asyncio.to_thread(forked.start)
        await asyncio.to_thread(forked.join, 60)
