"""Connecting: what is refused and why, and the plug-ins' fixed formats and entry points."""

import json
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

import sparsesync
from sparsesync.bindings import sglang, vllm
from sparsesync.bindings.inference.requests import Request, WorkerStatus
from support.engine_servers import Sglang, Vllm, both, eventually, status_of
from support.engines import Decoder, Experts


def test_vllm_that_is_set_up_wrongly_is_told_how(cluster):
    server = cluster.start(Vllm)
    first_release = {"id": "", "error": "", "ready": True, "version": None}
    for reply, advice in (
        (lambda **_: 1 / 0, "--weight-transfer-config"),
        (lambda **_: {"results": [first_release]}, "format 1, not 2"),
        (lambda **_: {"results": [WorkerStatus(ranks=2).to_json()]}, "internal data-parallel load"),
    ):
        server.broken = {"collective_rpc": reply}
        with pytest.raises(sparsesync.Error, match=advice):
            cluster.connect()


@both
def test_a_connect_that_fails_leaves_no_engine_joined(cluster, engine):
    dead = cluster.start(engine, count=2)
    dead.close()
    with pytest.raises(sparsesync.TransportError, match=dead.name):
        cluster.connect()
    eventually(lambda: not cluster.publisher.wait_for_subscribers(0))
    assert not cluster.servers[1].paused


@both
def test_a_refusal_reaches_the_trainer_with_its_names(cluster, engine):
    server = cluster.start(engine)
    del cluster.trainer["out"]
    cluster.restart_trainer()
    with pytest.raises(sparsesync.Error, match=rf"(?s){server.name}.*loads out"):
        cluster.connect()
    assert bool(server.paused) == (engine is Sglang)
    cluster.connect(frozen=["out"])
    assert not server.paused
    cluster.sync()
    assert server.holds(cluster.trainer | {"out": Decoder.checkpoint(0)["out"]})


def test_sglang_refuses_what_its_session_would_repack_twice(cluster):
    server = cluster.start(Sglang, Experts, repack="kernel")
    with pytest.raises(sparsesync.Error, match=r"experts is changed again.*left paused"):
        cluster.connect()
    assert server.paused


def test_other_releases_are_refused(cluster, monkeypatch):
    with pytest.raises(sparsesync.UsageError, match=r"vLLM 0.35.x, not 0.36.0"):
        Vllm.install(monkeypatch, "0.36.0")
    cluster.start(Sglang)
    Sglang.install(monkeypatch, "1.1.0")
    with pytest.raises(sparsesync.Error, match=r"SGLang 1.0.x, not 1.1.0"):
        cluster.connect()


def test_vllm_answers_a_bad_request_with_its_cause(cluster):
    server = cluster.start(Vllm)
    for message, cause in (
        ("[", "JSON object"),
        ({"format": 1, "action": "stage"}, "format 1, not 2"),
        ({"format": 2, "action": "explode"}, "action must be"),
        ({"format": 2, "action": "stage", "least": 1}, "'least'"),
        ({"format": 2, "action": "stage", "replicas": ["0"]}, "'replicas'"),
        ({"format": 2, "action": "stage", "token": "x"}, "'token'"),
        ({"format": 2, "action": "commit"}, "not connected"),
        ({"format": 2, "action": "connect", "source": "nowhere"}, "nowhere"),
        ({"format": 2, "action": "connect", "options": {"group": 1}}, "no option group"),
    ):
        status = status_of(server, message)
        assert cause in status.error and status.whole and not status.paused


@pytest.mark.parametrize(
    "options",
    [
        {"publisher": "127.0.0.1:1"},
        {"urls": "http://engine.invalid:1", "token": "a secret"},
        {"pol": "far"},
        {"store_options": {"session": object()}},
        {"urls": "127.0.0.1:1"},
        {"urls": "http://127.0.0.1:port"},
        {"urls": ["http://127.0.0.1:1"] * 2},
        {"prefix_cache": "maybe"},
        {"in_flight": "wait"},
        {"frozen": "visual.*"},
        {"timeout": -1},
    ],
)
def test_bad_options_are_refused_before_any_call(cluster, options):
    server = cluster.start(Sglang)
    with pytest.raises(sparsesync.UsageError):
        sglang.Client(**{"publisher": cluster.publisher, "urls": server.url} | options)
    assert not server.calls


def test_the_formats_are_pinned():
    golden = json.loads(Path(__file__).with_name("messages-v2.json").read_text())
    request = Request(action="connect", source="h:1", frozen=["v.*"], options={"pool": "far"})
    for message, fields in (
        (request, golden["request"]),
        (WorkerStatus(held="r:1"), golden["status"]),
    ):
        assert message.to_json() == fields and type(message).from_json(fields) == message


def test_the_entry_points_resolve():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    for group, module in (("vllm.general_plugins", vllm), ("sglang.srt.plugins", sglang)):
        value = project["entry-points"][group]["sparsesync"]
        assert EntryPoint("sparsesync", value, group).load() is module.register
