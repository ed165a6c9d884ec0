"""Choosing a UCX build, NICs and settings, and reading routes, for hardware that CI lacks."""

import importlib.util
import subprocess
from pathlib import Path

import pytest

from sparsesync.control.errors import TransportError
from sparsesync.engine.transport import select
from sparsesync.engine.transport.interface import Route
from sparsesync.engine.transport.ucx import driver, library
from sparsesync.engine.transport.ucx.fabric import nearest_ports, rdma_ports
from sparsesync.engine.transport.ucx.route import route_of, route_of_move
from sparsesync.engine.transport.ucx.settings import settings_for
from support.sysfs import add_adapter, add_device

SWITCH_A = "pci0000:10/0000:10:01.0/0000:11:00.0"
SWITCH_B = "pci0000:10/0000:10:02.0/0000:21:00.0"
RESOURCES = ["tcp/eth0", "tcp/lo", "posix/memory", *(f"rc_mlx5/mlx5_{i}:1" for i in (0, 1, 2, 4))]


@pytest.fixture
def sysfs(tmp_path):
    """Two sockets. The first has two switches: one with two NICs, one with a NIC and a dead NIC."""
    add_adapter(tmp_path, "mlx5_0", f"{SWITCH_A}/0000:12:00.0/0000:13:00.0")
    add_adapter(tmp_path, "mlx5_1", f"{SWITCH_A}/0000:12:01.0/0000:14:00.0")
    add_device(tmp_path, f"{SWITCH_A}/0000:12:02.0/0000:15:00.0")
    add_adapter(tmp_path, "mlx5_2", f"{SWITCH_B}/0000:22:00.0/0000:23:00.0")
    add_adapter(tmp_path, "mlx5_3", f"{SWITCH_B}/0000:22:01.0/0000:24:00.0", state="1: DOWN")
    add_device(tmp_path, f"{SWITCH_B}/0000:22:02.0/0000:25:00.0")
    add_adapter(tmp_path, "mlx5_4", "pci0000:80/0000:80:01.0/0000:81:00.0", socket=1)
    add_device(tmp_path, "pci0000:90/0000:90:01.0/0000:91:00.0", socket=1)
    add_adapter(tmp_path, "rxe0")
    return tmp_path


@pytest.mark.parametrize(
    ("gpu", "expected"),
    [
        ("0000:15:00.0", "mlx5_0:1 mlx5_1:1"),
        ("0000:25:00.0", "mlx5_2:1"),
        ("0000:91:00.0", "mlx5_4:1"),
        ("0000:ff:00.0", "mlx5_0:1 mlx5_1:1 mlx5_2:1 mlx5_4:1 rxe0:1"),
        (None, "mlx5_0:1 mlx5_1:1 mlx5_2:1 mlx5_4:1 rxe0:1"),
    ],
)
def test_the_nearest_active_ports_are_chosen(sysfs, gpu, expected):
    assert [port.name for port in nearest_ports(rdma_ports(sysfs), gpu, sysfs)] == expected.split()


def test_a_gpu_gets_a_rail_for_each_near_nic_and_may_still_use_any(sysfs):
    """Where rails do not meet, the only common NIC may be a far one."""
    settings = settings_for("0000:15:00.0", False, {}, sysfs)
    assert settings["MAX_RNDV_RAILS"] == settings["MAX_RMA_RAILS"] == "2"
    assert "NET_DEVICES" not in settings


def test_host_memory_uses_every_nic_and_tcp_one_rail(sysfs):
    assert settings_for(None, False, {}, sysfs)["MAX_RNDV_RAILS"] == "4"
    assert settings_for(None, False, {}, sysfs / "empty")["MAX_RNDV_RAILS"] == "1"


def test_one_interface_leaves_every_rdma_port(sysfs, monkeypatch):
    monkeypatch.setenv("SPARSESYNC_INTERFACE", "lo")
    devices = settings_for("0000:15:00.0", False, {}, sysfs)["NET_DEVICES"]
    assert devices == "mlx5_0:1,mlx5_1:1,mlx5_2:1,mlx5_4:1,rxe0:1,lo"


def test_efa_is_polled_and_may_have_many_adapters(sysfs):
    assert "MAX_COMPONENT_MDS" not in settings_for(None, False, {}, sysfs)
    (sysfs / "efa").mkdir()
    (sysfs / "class/infiniband/mlx5_0/device/driver").symlink_to(sysfs / "efa")
    assert settings_for(None, False, {}, sysfs)["MAX_COMPONENT_MDS"] == "32"
    assert driver._needs_polling(["tcp/eth0", "ud_verbs/rdmap16s27:1", "srd/rdmap16s27:1"])
    assert not driver._needs_polling([*RESOURCES, "ud_verbs/mlx5_0:1"])


def test_the_users_variables_win(sysfs):
    ours = settings_for("0000:15:00.0", True, {}, sysfs)
    for name in ours:
        assert name not in settings_for("0000:15:00.0", True, {f"UCX_{name}": ""}, sysfs)
    settings = settings_for(None, False, {"UCX_TCP_RX_SEG_SIZE": "64K"}, sysfs)
    assert "TCP_TX_SEG_SIZE" not in settings


def table(memory, protocol, carriers):
    return f"""
# | ucp_context_0 inter-node cfg#1 | tagged message by ucp_tag_send*(multi) from {memory} |
# |  0..inf | not this one | tcp/eth0 |
# | ucp_context_0 inter-node cfg#1 | tagged message by ucp_tag_send* from {memory} |
# +---------+------------+-------+
# | 0..8191 | eager copy-in copy-out | tcp/eth1 |
# | 8K..inf | (?) rendezvous {protocol} | {carriers} |
"""


@pytest.mark.parametrize(
    ("protocol", "carriers", "expected"),
    [
        (
            "zero-copy read from remote",
            "50% on rc_mlx5/mlx5_0:1/path0 and 50% on rc_mlx5/mlx5_1:1/path0",
            Route("ucx", "rc_mlx5/mlx5_0:1+rc_mlx5/mlx5_1:1", rdma=True, gpudirect=True),
        ),
        (
            "pipeline cuda_copy, fenced write to remote, frag host",
            "rc_mlx5/mlx5_0:1",
            Route("ucx", "rc_mlx5/mlx5_0:1", rdma=True),
        ),
        ("zero-copy read from remote", "cuda_ipc/cuda", Route("ucx", "cuda_ipc/cuda")),
        (
            "zero-copy fenced write to remote",
            "90% on rc_verbs/rxe0:1 and 10% on tcp/eth0",
            Route("ucx", "rc_verbs/rxe0:1+tcp/eth0"),
        ),
    ],
)
def test_a_route_is_that_of_large_messages_from_the_lanes_memory(protocol, carriers, expected):
    info = table("host memory", "zero-copy read from remote", "dc_mlx5/mlx5_9:1")
    info += table("cuda/GPU0", protocol, carriers)
    assert route_of(info, "cuda") == expected
    assert route_of(info, "host") == Route("ucx", "dc_mlx5/mlx5_9:1", rdma=True)


def test_without_tables_a_route_claims_only_what_every_lane_gives():
    info = """
#   lane[0]: cm tcp
#   lane[1]:  3:rc_mlx5/mlx5_0:1.0 md[2] -> md[2]/ib/sysdev[255] am am_bw#0
#   lane[2]:  2:tcp/eth0.0 md[1] -> md[1]/tcp/sysdev[255] rma_bw#0
#   lane[3]:  1:ud_mlx5/mlx5_0:1.0 md[2] -> md[2]/ib/sysdev[255] keepalive
"""
    assert route_of(info, "cuda") == Route("ucx", "rc_mlx5/mlx5_0:1+tcp/eth0")
    assert route_of("", "cuda") == Route("ucx")


def test_the_route_of_a_read_is_not_mistaken_for_its_memory():
    text = "{cpml} get(multi) into cuda/dev0 length 262144 zero-copy %s 9.1 MB/s 2.0 us"
    direct = route_of_move(text % "50% on srd/rdmap1:1 and 50% on srd/rdmap2:1", "cuda")
    assert direct == Route("nixl", "srd/rdmap1:1+srd/rdmap2:1", rdma=True, gpudirect=True)
    assert route_of_move(text % "cuda_ipc/cuda", "cuda") == Route("nixl", "cuda_ipc/cuda")


def build(prefix, version, verbs=True):
    """A prefix whose libraries load and report `version`."""
    folder = prefix / "lib"
    (folder / "ucx").mkdir(parents=True)
    source = f'const char *ucp_get_version_string(void) {{ return "{version}"; }}'
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libucp.so.0"]
    subprocess.run(command, input=source.encode(), check=True)
    for name in ["libucs.so.0", "libuct.so.0"] + ["ucx/libuct_ib.so.0"] * verbs:
        (folder / name).symlink_to(folder / "libucp.so.0")
    return folder


def test_the_first_recent_build_with_verbs_is_chosen_where_there_is_rdma(tmp_path):
    old = build(tmp_path / "old", "1.13.1")
    plain = build(tmp_path / "plain", "1.21.0", verbs=False)
    conda = build(tmp_path / "conda", "1.22.0")
    environ = {"LD_LIBRARY_PATH": f"{old}::{plain}", "CONDA_PREFIX": str(conda.parent)}
    assert library.choose(environ, has_rdma=True) == conda
    assert library.choose(environ, has_rdma=False) is None
    environ["RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY"] = "false"
    assert library.choose(environ, has_rdma=True) is None


def test_a_named_build_is_used_or_refused(tmp_path):
    wheel = Path(importlib.util.find_spec("libucx").origin).parent
    assert library.choose({"SPARSESYNC_UCX": str(wheel)}, has_rdma=False) == wheel / "lib"
    with pytest.raises(TransportError, match=r"SPARSESYNC_UCX=.* holds no UCX"):
        library.choose({"SPARSESYNC_UCX": str(tmp_path)}, has_rdma=True)


def test_rdma_hardware_without_verbs_is_explained(sysfs, monkeypatch):
    monkeypatch.setattr(select, "rdma_ports", lambda: rdma_ports(sysfs))
    monkeypatch.setattr(library, "loaded_folder", lambda: sysfs)
    assert select.why_no_rdma("ucx", RESOURCES) is None
    assert "its UCX has no verbs: pip install" in select.why_no_rdma("ucx", ["tcp/eth0"])
    monkeypatch.setattr(select, "rdma_ports", lambda: rdma_ports(sysfs)[3:4])
    assert "mlx5_3:1 is DOWN" in select.why_no_rdma("ucx", ["tcp/eth0"])
