"""What the first release wrote still opens, and its peers are told why they cannot connect."""

import contextlib
import json
import socket
import struct
import threading
from pathlib import Path

import pytest
import torch
from compatibility.record import ENCODINGS, VERSIONS, first_frame, weights_at
from safetensors.torch import load_file, save_file

import sparsesync
from sparsesync.control.net.handshake import PROTOCOL
from sparsesync.control.profile import load_profile
from support.command import invoke, invoke_json
from support.syncing import TIMEOUT, assert_same, clone, zeros

FILES = Path(__file__).with_name("first-release")
HANDSHAKE = json.loads((FILES / "handshake.json").read_text())


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_its_deltas_apply(tmp_path, encoding):
    delta, weights = FILES / f"{encoding}.delta", weights_at(1)
    save_file(clone(weights), tmp_path / "base")
    sparsesync.patch(weights, delta.read_bytes())
    assert_same(weights, weights_at(2))
    invoke("apply", tmp_path / "base", delta, "-o", tmp_path / "out")
    assert_same(load_file(tmp_path / "out"), weights_at(2))
    assert invoke_json("inspect", delta)["bytes"] == delta.stat().st_size


def test_its_store_is_read_verified_and_checked_out(tmp_path):
    store = FILES / "store"
    for engine in (zeros(weights_at(1)), weights_at(2)):
        with sparsesync.Subscriber(engine, store) as subscriber:
            for version in (4, 1, 2, 3):
                assert subscriber.update(TIMEOUT, version=version) == version
                assert_same(engine, weights_at(version))
    assert invoke_json("verify", store)["runs"][0]["rebuildable"] == list(VERSIONS)
    assert invoke_json("inspect", store)["newest_delta"]["version"] == 4
    invoke("checkout", store, "latest", "-o", tmp_path / "out.pt")
    assert_same(torch.load(tmp_path / "out.pt"), weights_at(4))


def test_its_profiles_load():
    assert list(load_profile(FILES / "tuned.toml")) == ["near", "far"]
    near, far, default = load_profile(FILES / "every-setting.toml").values()
    assert (near.transport, near.encoding, near.bucket_size) == ("tcp", "plain", 4 << 20)
    assert (near.depth, near.streams, near.compress, near.staleness) == (8, 2, False, 3)
    assert (far.bucket_size, far.rate, far.staleness) == (500_000, 25e6, "free")
    assert (default.encoding, default.rate, default.staleness) == (None, 50e6, "sync")


@pytest.mark.parametrize(
    ("kind", "figure"),
    [
        ("codec", "XOR + zstd 2.885 72 1.74 ms"),
        ("sync", "sparsesync 29.3 ms 29.3 ms"),
        ("fabric", "4.1 kB 285 µs 18.7 MB/s"),
        ("targets", "sparsesync 1.024 203 704 ms"),
        ("targets", "time for 10 times the bytes 2.03 1 at most 11 met"),
        ("costs", "catching up 2 versions 14.8 kB"),
        ("workload", "-16 0.0668% 78.7%"),
        ("pools", "compact should take 9.6 ms and plain 11.1 ms"),
        ("tune", "1,894 Mbit/s"),
    ],
)
def test_its_results_show_the_figures_that_it_showed(tmp_path, kind, figure):
    shown = invoke("bench", "show", FILES / "results" / f"{kind}.json", "--out", tmp_path)
    assert figure in " ".join(shown.split())
    assert kind == "costs" or list(tmp_path.glob("*.png"))


def test_its_sweep_still_answers_questions():
    saved = FILES / "results" / "tune.json"
    (answer,) = invoke_json("tune", "--from", saved, "--what-if", "size=16GB,rate=200mbit")
    assert answer.keys() >= json.loads(saved.read_text())["what_ifs"][0].keys()


def test_its_subscriber_is_refused_with_both_protocols(caplog):
    reason = f"the connecting side speaks protocol 1, and the listening side protocol {PROTOCOL}"
    with sparsesync.Publisher(weights_at(1), transport="tcp") as publisher:
        port = int(publisher.address.rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port)) as peer:
            peer.sendall(bytes.fromhex(HANDSHAKE["hello"]))
            answer = first_frame(peer)
    # As that release reads it: wire format 1, message 5, and a list of one string.
    assert answer[8:12] == bytes([1, 5, 0x91, 0xD9])
    assert answer[13:].decode().startswith(reason)
    assert reason in caplog.text


@pytest.fixture
def old_listener():
    """Answers each peer as that release's publisher, relay and coordinator do."""

    def serve(server):
        while not stopped.is_set():
            with contextlib.suppress(OSError, struct.error), server.accept()[0] as peer:
                first_frame(peer)
                peer.sendall(bytes.fromhex(HANDSHAKE["challenge"]))
                peer.recv(1)

    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(0.05)
        stopped, thread = threading.Event(), threading.Thread(target=serve, args=(server,))
        thread.start()
        yield f"127.0.0.1:{server.getsockname()[1]}"
        stopped.set()
        thread.join()


def test_its_publisher_and_coordinator_are_refused_with_both_protocols(old_listener):
    reason = f"the connecting side speaks protocol {PROTOCOL}, and the listening side protocol 1"
    with (
        sparsesync.Subscriber(weights_at(1), old_listener, transport="tcp") as subscriber,
        pytest.raises(sparsesync.Error, match=reason),
    ):
        subscriber.update(TIMEOUT)
    with pytest.raises(sparsesync.Error, match=reason):
        invoke("status", old_listener)
