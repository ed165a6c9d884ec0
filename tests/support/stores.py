"""Stores to test against: folders, and SeaweedFS as an S3 server on loopback."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import sparsesync
from sparsesync.engine.store.manifest import ENTRY, Name, PackManifest
from support.syncing import TIMEOUT, assert_same, clone, step, zeros

ROOT = Path(__file__).parents[2]
#: Of the test server only.
KEY, SECRET = "test-key", "test-secret"


def publisher_of(weights, store, **options):
    return sparsesync.Publisher(weights, store=store, **{"transport": "tcp", **options})


def record(publisher, weights, count):
    """Take `count` steps, and store each. Returns copies of the weights by version."""
    history = {}
    for _ in range(count):
        update = publisher.publish()
        assert update.wait(TIMEOUT, until="stored").stored == update.version
        history[update.version] = clone(weights)
        step(weights, update.version)
    return history


def fill(store, weights, count, **options):
    """A folder store whose anchors lie exactly `anchor_every` apart."""
    history, every = {}, options.get("anchor_every", count)
    with publisher_of(weights, store, **options) as publisher:
        for version in range(1, count + 1):
            history |= record(publisher, weights, 1)
            if version % every == 1:
                eventually(lambda: manifests(store, f"{version:09d}.anchor"))  # noqa: B023
    return history


def manifests(store, prefix="0"):
    return sorted(Path(store).glob(f"*/versions/{prefix}*"))


def parts(manifest):
    return sorted((manifest.parents[1] / "data" / manifest.suffix[1:]).iterdir())


def listed(store):
    return [Name.parse(path.name) for path in manifests(store)]


def assert_holds(store, history, versions=None):
    """A reader with nothing rebuilds each version that is listed."""
    found = sorted({name.version for name in listed(store)})
    assert found and found == (versions or found)
    for version in found:
        engine = zeros(history[version])
        with sparsesync.Subscriber(engine, store) as subscriber:
            assert subscriber.update(TIMEOUT, version=version) == version
        assert_same(engine, history[version])


def flip(path, place=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if place is None else place] ^= 0x10
    path.write_bytes(data)


def lie_about(manifest_path):
    """Damage a body, and give it checksums to match."""
    manifest, part = PackManifest.from_bytes(manifest_path.read_bytes()), parts(manifest_path)[0]
    entries = np.frombuffer(manifest.entries, ENTRY).copy()
    start, size = int(entries["offset"][0]), int(entries["record"]["size"][0])
    flip(part, start + size // 2)
    entries["crc"][0] = zlib.crc32(part.read_bytes()[start : start + size])
    manifest_path.write_bytes(replace(manifest, entries=entries.tobytes()).to_bytes())


HARMS = {
    "manifest gone": lambda manifest: manifest.unlink(),
    "manifest damaged": flip,
    "manifest empty": lambda manifest: manifest.write_bytes(b""),
    "manifest of another version": lambda m: shutil.copyfile(manifests(m.parents[2])[1], m),
    "part gone": lambda manifest: parts(manifest)[0].unlink(),
    "part damaged": lambda manifest: flip(parts(manifest)[0]),
    "part cut": lambda manifest: parts(manifest)[0].write_bytes(b"cut"),
    "part forged": lie_about,
}


def eventually(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [s.getsockname()[1] for s in sockets]


def s3_options(port):
    """Explicit credentials and region, so that the client looks nothing up."""
    return {
        "key": KEY,
        "secret": SECRET,
        "endpoint_url": f"http://127.0.0.1:{port}",
        "client_kwargs": {"region_name": "us-east-1"},
        "config_kwargs": {"s3": {"addressing_style": "path"}, "proxies": {}},
    }


def find_weed():
    installed = ROOT / ".cache" / "seaweedfs" / "bin" / "weed"
    if weed := (installed if installed.exists() else shutil.which("weed")):
        return weed
    reason = "SeaweedFS is not installed: run .ci/seaweedfs"
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(reason)
    pytest.skip(reason)


@contextlib.contextmanager
def seaweedfs(folder):
    """Yields the port of its S3 API."""
    weed, config = find_weed(), folder / "s3.json"
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write"]}
    config.write_text(json.dumps({"identities": [identity]}))
    names = [
        f"{s}.port{kind}" for s in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [weed, "server", "-s3", f"-dir={folder}", f"-s3.config={config}"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-s3.port.iceberg=0", "-master.peers=none", "-master.volumeSizeLimitMB=64"]
    command += ["-volume.max=64", *(f"-{name}={port}" for name, port in ports.items())]
    log = folder / "log.txt"
    with (
        open(log, "wb") as output,
        subprocess.Popen(command, cwd=folder, stdout=output, stderr=output) as server,
    ):

        def is_listening():
            assert server.poll() is None, log.read_text()[-3000:]
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", ports["s3.port"])) == 0

        try:
            eventually(is_listening)
            yield ports["s3.port"]
        finally:
            server.kill()
