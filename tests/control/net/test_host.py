"""Addresses that peers can reach, and the cluster's rules for ports and interfaces."""

import socket

import pytest

from sparsesync.bindings.inference.following import readiness_check
from sparsesync.control.errors import TransportError, UsageError
from sparsesync.control.net import host, sockets
from sparsesync.control.net.channel import listen
from support.addresses import ACCESS, listen_and_dial
from support.hosts import on_a_host
from support.lanes import hear


async def test_a_wildcard_gives_an_address_that_can_be_dialled():
    ipv6 = "ip link add one up type veth peer name two; ip link set two up; "
    ipv6 += "ip address add 2001:db8::1/64 dev one nodad"
    ipv4 = "ip address add 192.0.2.1/24 dev one; ip address add 198.51.100.1/24 dev two; "
    ipv4 += "ip route add default dev two"
    rules = {"SPARSESYNC_INTERFACE": " one\n", "SPARSESYNC_PORTS": "7400-7499"}
    cases = [
        ("", {}, "[::]:7000", ("127.0.0.1:7000", "::")),
        (ipv6, {}, "[::]:7000", ("[2001:db8::1]:7000", "::")),
        (ipv4, {}, "0.0.0.0:7000", ("198.51.100.1:7000", "0.0.0.0")),
        ("", {}, "[::]:7000", ("198.51.100.1:7000", "::")),
        ("", rules, "0.0.0.0:0", ("192.0.2.1:7400", "192.0.2.1")),
        ("", rules, "[::]:7000", ("[2001:db8::1]:7000", "2001:db8::1")),
    ]
    async with on_a_host(listen_and_dial) as pipe:
        for *case, expected in cases:
            pipe.send(case)
            assert await hear(pipe) == expected, case


async def test_a_range_that_is_full_is_named(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monkeypatch.setenv("SPARSESYNC_PORTS", f" {port} ")
        with pytest.raises(TransportError, match=f"every port in SPARSESYNC_PORTS={port}-{port}"):
            await listen("127.0.0.1:0", ACCESS, None, silence_s=60)


def test_the_readiness_check_keeps_to_the_rules_too(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        first = taken.getsockname()[1]
        monkeypatch.setenv("SPARSESYNC_PORTS", f"{first}-{min(first + 50, 65535)}")
        monkeypatch.setenv("SPARSESYNC_INTERFACE", "lo")
        with readiness_check("0.0.0.0:0", dict) as address:
            bound, port = sockets.parse_address(address)
    assert bound == "127.0.0.1" and first < port <= first + 50


@pytest.mark.parametrize("text", ["7500-7400", "0-10", "7400-70000", "7400,7401", "many"])
def test_a_bad_range_is_refused(text, monkeypatch):
    monkeypatch.setenv("SPARSESYNC_PORTS", text)
    with pytest.raises(UsageError, match="SPARSESYNC_PORTS must be a range"):
        host.allowed_ports()


def test_an_unknown_interface_is_refused_with_those_that_exist(monkeypatch):
    monkeypatch.setenv("SPARSESYNC_INTERFACE", "nothing0")
    with pytest.raises(UsageError, match=r"'nothing0', but the interfaces .*: lo"):
        host.chosen_interface()


def test_other_ranks_listen_where_the_first_ranks_peers_can_reach_them():
    assert sockets.beside("localhost:7400") == "localhost:0"
    assert sockets.beside("10.0.0.5:7400") == "0.0.0.0:0"
    either = "[::]:0" if socket.has_dualstack_ipv6() else "0.0.0.0:0"
    assert sockets.beside("trainer:7400") == sockets.beside("[2001:db8::1]:7400") == either
