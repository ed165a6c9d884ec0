"""The transports' own suite, the doctor, and then a real sync with a death, all over RDMA verbs.

`.ci/softroce` runs this in a guest with a Soft-RoCE device. The kernel's counters are the proof:
RDMA packets enough to hold the weights, and far too few TCP bytes. Control messages do use TCP.

Importing torch is slow under emulation, so every process is forked from this one, before UCX
starts. Arguments name the checks to run. The default is "lanes doctor sync keys", where "lanes"
is the few tests of the suite that CI has time for; "all-lanes" is the whole of it.
"ngc" runs both transports beside a UCX that all libraries see.
Name "keys" last: it starts NIXL alone, and a UCX with verbs cannot start after that.
"""

import asyncio
import contextlib
import ctypes
import hashlib
import logging
import multiprocessing
import os
import signal
import struct
import sys
import time
from pathlib import Path

import pytest
import torch
import uvloop

from sparsesync import Publisher, Subscriber, SyncError
from sparsesync.bindings.cli import doctor_checks
from sparsesync.control.errors import TransportError
from sparsesync.engine.transport.nixl.inner_ucx import TrialMove
from sparsesync.engine.transport.ucx import driver

TESTS = Path(__file__).parents[1]
sys.path.insert(0, str(TESTS))

from support import beside_ucx, lanes  # noqa: E402

HOST = "192.0.2.1"
#: By subscriber. The first is polled, as it would be on EFA.
TRANSPORTS = {"polled": "ucx", "survivor": "nixl", "victim": "ucx"}
SOME_LANES = "route or view or cancelled_receive or spares_other or killed_sender"
TOKEN = "a token for the guest alone"
PACKET_BYTES = 4096  # RoCE's largest payload
SECONDS = 120
BEGAN = time.monotonic()


def say(text):
    print(f"[{time.monotonic() - BEGAN:5.1f} s] {text}")


def counters():
    packets = Path("/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts")
    # TCP to any of the guest's own addresses crosses lo. Soft-RoCE's packets do not.
    return int(packets.read_text()), int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def prove_rdma(what, before, payload_bytes):
    packets, tcp_bytes = (now - then for now, then in zip(counters(), before, strict=True))
    say(f"{what}: {payload_bytes:,} bytes, {packets:,} RDMA packets, {tcp_bytes:,} bytes of TCP")
    assert packets * PACKET_BYTES >= payload_bytes, "too few RDMA packets to hold the payload"
    assert tcp_bytes < payload_bytes / 10, "too much went over TCP"


def hear(pipe):
    assert pipe.poll(SECONDS), "the other process said nothing"
    return pipe.recv()


def fingerprint(tensors):
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.view(torch.uint8).numpy())
    return digest.hexdigest()


def fork(function, *arguments):
    """The child sleeps until it is sent its first argument."""
    ours, theirs = multiprocessing.Pipe()

    def run():
        function(theirs, theirs.recv(), *arguments)

    process = multiprocessing.get_context("fork").Process(target=run, daemon=True)
    process.start()
    theirs.close()
    return process, ours


def spare(pipe, order):
    before, function, arguments = order
    lanes.run(before, function, pipe, *arguments)


def check_lanes(spares, selection):
    def start(before, function, *arguments):
        process, pipe = spares.pop()
        pipe.send((before, function, arguments))
        return process, pipe

    lanes.KINDS, lanes.LARGE, lanes.start = ["ucx-rdma", "nixl-rdma"], 8 << 20, start
    plugins = "--disable-plugin-autoload -p asyncio -p timeout -p no:cacheprovider --assert=plain"
    options = ["-k", selection, "-q", "--tb=short", "--color=no", "--durations=3", *plugins.split()]
    before = counters()
    files = [str(TESTS / f"engine/transport/test_{name}.py") for name in ("transports", "nixl")]
    assert pytest.main([*files, *options]) == 0
    say(f"the suite sent {counters()[0] - before[0]:,} RDMA packets")


async def check_keys():
    """The device holds a sender to its key, even on a live endpoint and without NIXL's checks."""

    async def writes(sender, key, target):
        packed = key.metadata.partition(struct.pack("<QQQ", key.address, key.length, 0))[2]
        endpoint = sender._agent._ucx, sender._connection._endpoint
        places = sent.data_ptr(), target.zero_().data_ptr(), len(sent)
        write = TrialMove(*endpoint, packed, *places, writes=True)
        with contextlib.suppress(TransportError):
            async with asyncio.timeout(SECONDS):
                while not write.is_done():
                    await asyncio.sleep(0.01)
        return bool(target.any())

    sent, meant, private = lanes.pattern(1 << 16), lanes.blank(1 << 16), lanes.blank(1 << 16)
    async with lanes.transport_of("nixl-rdma") as ours, lanes.transport_of("nixl-rdma") as theirs:
        ours.moves_cuda = theirs.moves_cuda = True  # So that the lanes come bare.
        first, second = [await lanes.join(ours, theirs, number) for number in range(2)]
        for (sender, receiver), buffer in (first, meant), (second, private):
            await asyncio.gather(sender.send(sent), receiver.receive(buffer))
        key = theirs._agent.register(meant)
        assert await writes(first[0], key, meant)
        assert await writes(second[0], key, meant)
        assert not await writes(first[0], key, private), "a key reached beyond its buffer"
        await first[1].close()
        assert not await writes(second[0], key, meant), "a key outlived its lane"
    say("the device refused a write beyond a key, and one with the key of a closed lane")


async def beside_a_global_ucx(pipe):
    """As in NGC's containers, where torch loads HPC-X's libucs for all libraries to see."""
    ctypes.CDLL(f"{os.environ['CONDA_PREFIX']}/lib/libucs.so.0", ctypes.RTLD_GLOBAL)
    kinds = "nixl-rdma", "ucx-rdma"
    pipe.send([await beside_ucx.carries(kind, lanes.pattern(1 << 18)) for kind in kinds])


def check_ngc(spares):
    process, pipe = spares.pop()
    before = counters()
    pipe.send((None, beside_a_global_ucx, ()))
    assert hear(pipe) == [True, True]
    process.join(SECONDS)
    assert process.exitcode == 0, process.exitcode
    prove_rdma("both transports beside a global UCX", before, 2 << 18)


def check_doctor():
    findings = {finding.check: finding for finding in doctor_checks.examine()}
    for check in ("RDMA", "port", "memlock", "RDMA transfer"):
        assert findings[check].status == "ok", findings[check]
    assert "ucx: " in findings["RDMA"].detail and "nixl: " in findings["RDMA"].detail
    say(f"doctor: {findings['RDMA transfer'].detail}")


def blank_weights():
    return {f"layers.{i}.weight": torch.zeros(256, 1024, dtype=torch.bfloat16) for i in range(4)}


def rollout(pipe, address, name):
    weights = blank_weights()
    if name == "polled":
        driver._needs_polling = any
    options = {"name": name, "transport": TRANSPORTS[name], "require": "rdma", "token": TOKEN}
    with Subscriber(weights, address, **options) as client:
        while hear(pipe):
            pipe.send((client.update(timeout=SECONDS), fingerprint(weights.values())))


def train(weights, share):
    for tensor in weights.values():
        bits = tensor.view(torch.int16)
        noise = torch.randint(-(2**15), 2**15, bits.shape, dtype=torch.int16)
        bits.copy_(torch.where(torch.rand(bits.shape) < share, noise, bits))


def check_sync(rollouts):
    weights = blank_weights()

    def committed(name, version):
        return hear(rollouts[name][1]) == (version, fingerprint(weights.values()))

    with Publisher(weights, listen=f"{HOST}:0", require="rdma", token=TOKEN) as trainer:
        for _, pipe in rollouts.values():
            pipe.send(trainer.address)
        trainer.wait_for_subscribers(len(rollouts), timeout=SECONDS)

        for what, share in (("a full copy", 1.0), ("a sparse update", 0.1)):
            train(weights, share)
            before = counters()
            for _, pipe in rollouts.values():
                pipe.send(True)
            report = trainer.publish().wait(timeout=SECONDS)
            routes = {name: f"{TRANSPORTS[name]} (rc_verbs/rxe0:1)" for name in rollouts}
            assert report.transports == routes, report.transports
            assert all(committed(name, report.version) for name in rollouts)
            prove_rdma(what, before, sum(report.wire_bytes.values()))
        assert max(report.wire_bytes.values()) < report.dense_bytes / 2
        polled, pipe = rollouts["polled"]
        pipe.send(False)
        polled.join(SECONDS)
        assert polled.exitcode == 0, polled.exitcode

        # The victim is stopped first, so that it dies with an update on its way to it.
        victim, pipe = rollouts["victim"]
        pipe.send(True)
        time.sleep(1)
        os.kill(victim.pid, signal.SIGSTOP)
        train(weights, 0.1)
        before = counters()
        rollouts["survivor"][1].send(True)
        update = trainer.publish()
        report = update.wait(timeout=SECONDS, quorum=1)
        assert committed("survivor", report.version)
        prove_rdma("an update beside a stopped peer", before, report.wire_bytes["survivor"])
        victim.kill()
        try:
            update.wait(timeout=SECONDS)
        except SyncError as error:
            assert not isinstance(error, TimeoutError), "the death went unnoticed"
            say(f"the publisher saw the death: {error.report.failed['victim']}")
        else:
            raise AssertionError("a dead subscriber counted as committed")

        train(weights, 0.1)
        before = counters()
        rollouts["survivor"][1].send(True)
        report = trainer.publish().wait(timeout=SECONDS)
        assert committed("survivor", report.version)
        prove_rdma("an update after the death", before, report.wire_bytes["survivor"])

        survivor, pipe = rollouts["survivor"]
        pipe.send(False)
        survivor.join(SECONDS)
        assert survivor.exitcode == 0, survivor.exitcode


def main(checks):
    logging.basicConfig()
    torch.manual_seed(0)
    spares = [fork(spare) for _ in range(9)]
    rollouts = {name: fork(rollout, name) for name in TRANSPORTS}
    steps = {
        "lanes": lambda: check_lanes(spares, SOME_LANES),
        "all-lanes": lambda: check_lanes(spares, "rdma"),
        "ngc": lambda: check_ngc(spares),
        "doctor": check_doctor,
        "sync": lambda: check_sync(rollouts),
        "keys": lambda: uvloop.run(check_keys()),
    }
    failed = []
    with contextlib.ExitStack() as stack:
        for process, _ in (*spares, *rollouts.values()):
            stack.callback(process.kill)
        for name in checks or ("lanes", "doctor", "sync", "keys"):
            try:
                steps[name]()
            except Exception:  # A guest takes long to start, so the other checks still run.
                logging.exception("%s failed", name)
                failed.append(name)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
