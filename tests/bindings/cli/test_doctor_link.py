"""The doctor between two hosts, and so every transport on networks that clusters have."""

import asyncio
import json
from dataclasses import replace
from unittest import mock

import pytest
import torch
from docs.pages import arguments

from sparsesync.bindings.cli.doctor_link import examine_link, judge
from sparsesync.control.errors import AccessError, TransportError, UsageError
from sparsesync.engine.transport import notices, trial
from sparsesync.engine.transport.interface import Route
from sparsesync.engine.transport.network import Network
from sparsesync.engine.transport.ucx.driver import UcxWorker
from sparsesync.engine.transport.ucx.fabric import rdma_ports
from support import command
from support.channels import make_tls
from support.hosts import across
from support.lanes import ACCESS
from support.links import try_each_transport
from support.sysfs import add_adapter

DOCKER = "ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0; "
DOCKER += "ip link add inner up master docker0 type veth peer name outer; ip link set outer up"


def routes(results):
    return {name: report.route for name, (report, _) in results.items()}


async def test_hosts_whose_addresses_are_on_bridges():
    bridge = "ip link add br0 up type bridge; ip link set eth0 master br0; "
    bridge += "ip address add 192.0.2.{}/24 dev br0; ip route add default dev br0; " + DOCKER
    scripts = bridge.format(1), bridge.format(2)
    first, second = await across(scripts, try_each_transport, "192.0.2.1", {})
    expected = {"ucx": "ucx (tcp/br0)", "nixl": "nixl (tcp/br0)", "tcp": "tcp"}
    assert routes(first) == routes(second) == expected
    assert first["ucx"][1][0] == "192.0.2.1:7000"


async def test_hosts_with_only_ipv6_that_may_open_few_ports_on_one_interface():
    script = "ip address add 2001:db8::{}/64 dev eth0 nodad; " + DOCKER
    rules = {"SPARSESYNC_PORTS": "7000-7009", "SPARSESYNC_INTERFACE": "eth0"}
    scripts = script.format(1), script.format(2)
    first, second = await across(scripts, try_each_transport, "[2001:db8::1]", rules)
    expected = {"ucx": "ucx (tcp/eth0)", "nixl": "nixl (tcp/eth0)", "tcp": "tcp"}
    assert routes(first) == routes(second) == expected
    for name, (report, (_, places)) in first.items():
        assert len(places) == (1 if name == "tcp" else 2)
        assert all(host == "2001:db8::1" and 7000 <= port <= 7009 for host, port in places)
        assert report.bucket_bytes == 1 << 20
        assert report.bytes_per_s == second[name][0].bytes_per_s > 0
        assert report.port_bytes_per_s == 10e9 / 8  # What a veth claims.
        assert [finding.check for finding in report.findings] == ["route", "bandwidth"]


def test_the_command_on_both_sides():
    options = "--bucket-size", "64 KiB", "--device", "CPU"
    listen = arguments("two-hosts.md", "sparsesync", "--listen", {"0.0.0.0:7400": "127.0.0.1:0"})
    with command.started(*listen, *options) as listener:
        invitation = next(line for line in listener.stderr if "--connect" in line)
        address = {"trainer:7400": invitation.split()[-1]}
        connect = arguments("two-hosts.md", "sparsesync", "--connect", address)
        assert invitation.split()[-3:] == connect
        report = json.loads(command.invoke(*connect, "--json"))
        assert listener.wait(60) == 0
        assert report["link"]["route"] in listener.stdout.read()
    assert report["link"]["bucket_bytes"] == 64 << 10
    assert [finding["status"] for finding in report["findings"]] == ["ok", "ok"]


def test_the_command_over_tls_takes_the_route_that_a_run_would(tmp_path):
    tls = make_tls(tmp_path)
    files = "--tls-certificate", tls.certificate, "--tls-key", tls.key
    with command.started(
        "doctor", "--listen=127.0.0.1:0", "--bucket-size=4KiB", *files
    ) as listener:
        invitation = next(line for line in listener.stderr if "--connect" in line)
        connect = invitation.partition("run: sparsesync")[2].split()
        with pytest.raises(AccessError, match="its TLS certificate"):
            command.invoke(*connect)
        trust = "--tls-ca", tls.ca, "--tls-server-name=publisher.test"
        report = command.invoke_json(*connect, *trust)
        assert listener.wait(60) == 0
    assert report["link"]["route"] == "tcp (tls)"
    assert "not encrypted" in report["findings"][0]["remedy"]
    with pytest.raises(UsageError, match="add --listen or --connect"):
        command.invoke("doctor", "--tls")


async def test_a_trial_falls_back_to_tcp_as_a_run_does_and_says_why(monkeypatch, caplog):
    monkeypatch.setattr(UcxWorker, "connect", mock.Mock(side_effect=TransportError("a wall")))
    monkeypatch.setattr(notices, "_told", set())
    one = trial.LaneTrial(Network(ACCESS, "auto", None, 60), torch.device("cpu"), 4096, round_s=0)
    address = asyncio.get_running_loop().create_future()
    listening = asyncio.create_task(one.listen("127.0.0.1:0", address.set_result))
    outcomes = await one.connect(await address, print), await listening
    assert [(str(outcome.route), outcome.is_exact) for outcome in outcomes] == [("tcp", True)] * 2
    assert "using TCP" in caplog.text and "a wall" in caplog.text


def test_a_peer_that_never_comes_and_bad_options_are_named():
    with pytest.raises(TransportError, match=r"did not end in 0\.2 s: no peer"):
        examine_link("127.0.0.1:0", listening=True, transport="tcp", timeout_s=0.2)
    with pytest.raises(UsageError, match="the device must be"):
        examine_link("127.0.0.1:0", listening=True, device="gpu")
    with pytest.raises(UsageError, match="the bucket size must be"):
        examine_link("127.0.0.1:0", listening=True, bucket_bytes=1 << 40)


FAST = Route("ucx", "rc_mlx5/mlx5_0:1+rc_mlx5/mlx5_1:1", rdma=True, gpudirect=True)
GOOD = trial.TrialOutcome("b:1", FAST, 64 << 20, 45e9, 50e9, 0, True, True, "")


def test_a_routes_rate_is_that_of_its_ports_together(tmp_path, monkeypatch):
    for number in range(3):
        add_adapter(tmp_path, f"mlx5_{number}")
    monkeypatch.setattr(trial, "rdma_ports", lambda: rdma_ports(tmp_path))
    assert trial.port_bytes_per_s(FAST, "127.0.0.1") == 100e9
    assert trial.port_bytes_per_s(Route("ucx", "sysv"), "127.0.0.1") is None


@pytest.mark.parametrize(
    ("change", "problems"),
    [
        ({}, {}),
        ({"bytes_per_s": 5e9}, {"bandwidth": "lspci"}),
        ({"is_exact": False}, {"bytes": "do not train"}),
        ({"route": replace(FAST, gpudirect=False)}, {"GPUDirect": "nvidia_peermem"}),
        ({"route": Route("tcp"), "obstacle": "no verbs"}, {"route": "no verbs"}),
        ({"route": Route("tcp"), "has_ports": False, "bytes_per_s": 1e9}, {}),
    ],
)
def test_a_poor_link_is_a_problem_with_a_remedy(change, problems):
    findings = judge(replace(GOOD, **change), torch.device("cuda", 0))
    found = {f.check: f.remedy for f in findings if f.status == "problem"}
    assert found.keys() == problems.keys()
    assert all(problems[check] in remedy for check, remedy in found.items())
