"""The benchmarks that take several processes, on tiny workloads."""

import json
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
from compatibility.fields import assert_has_released_fields
from docs.pages import arguments
from safetensors.torch import save_file

import sparsesync
from sparsesync.bench import links, sync
from sparsesync.bench.cases import METHODS, Case, CaseEntry
from sparsesync.bench.meters import Meter
from sparsesync.bench.workload import WorkloadSpec
from sparsesync.bench.world import Place, launched, meet
from support.command import (
    assert_ended,
    children_of,
    environment,
    invoke,
    invoke_json,
    read_until,
    run,
    started,
)

QUICK = "--rounds", 2, "--device", "cpu"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_a_sweep_over_limited_links(tmp_path):
    sweep = "--rate", "200mbit,unshaped", "--subscribers", "1,2", "--size", "1MB", "--idle", 0.1
    result = invoke_json("bench", "sync", *sweep, *QUICK, "--out", tmp_path)
    assert_has_released_fields(result)
    assert result["swept"] == ["link rate", "subscribers"]
    assert len(result["cases"]) == 4
    for case in result["cases"]:
        entries = {entry["method"]: entry for entry in case["entries"]}
        assert set(entries) == set(METHODS) - {"compact"}
        for entry in entries.values():
            # The interface saw what the method says that it sent, and little else.
            columns = entry["wire_bytes"], entry["interface_bytes"], entry["resent_segments"]
            for sent, counted, resent in zip(*columns, strict=True):
                assert 0 < sent * case["subscribers"] < counted
                assert counted - resent * links.MTU < (1.05 * sent + 10_000) * case["subscribers"]
        dense, ours = entries["broadcast"], entries["auto"]
        assert (dense["transport"], ours["transport"][:8]) == ("gloo", "ucx (tcp")
        assert ours["wire_bytes"][0] < dense["wire_bytes"][0] / 10
        assert {"send", "unpack", "commit"} <= {event[1] for event in ours["timeline"]}
        if case["bits_per_s"]:  # however busy the machine, a limited link is never faster
            assert min(dense["total_s"]) > 0.9 * 8 * dense["dense_bytes"] / case["bits_per_s"]
    assert (tmp_path / "sync-timeline.png").exists()
    assert "200 Mbit/s, 2 subscribers" in invoke("bench", "show", tmp_path / "sync.json")


def test_targets_has_every_row(tmp_path):
    weights = torch.randn(500_000, generator=torch.Generator().manual_seed(0)).bfloat16()
    for step in range(2):
        weights.view(torch.int16)[::100] += 1
        save_file({"w": weights}, tmp_path / f"{step}.safetensors")
    result = invoke_json("bench", "targets", tmp_path, "--rounds", 1, "--idle", 0.1)
    assert_has_released_fields(result)
    assert len(result["targets"]) == 19
    assert all(row["median"] >= 0 for row in result["targets"])
    tenfold, many = (
        {key: [e[key] for e in case["entries"]] for key in ("tensors", "dense_bytes")}
        for case in result["cases"][3:5]
    )
    assert tenfold["dense_bytes"] == [10_000_000, 1_000_000]
    assert many == {"tensors": [50_000, 300], "dense_bytes": [1_000_000] * 2}


def test_fabric_with_no_privilege(tmp_path):
    """Inside its own user namespace, with no capabilities, the command is an ordinary user's."""
    unprivileged = ["unshare", "--map-user=1000", "--map-group=1000"]
    options = "--rate", "200mbit", "--sizes", "8,1MiB", "--json", "--out", tmp_path
    done = run("bench", "fabric", *options, *QUICK, prefix=unprivileged)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert_has_released_fields(result)
    for name, path in zip(["ucx", "nixl"], result["paths"], strict=True):
        assert path["transport"].startswith(f"{name} (tcp")
        assert 0 < max(path["sizes"][1]["bytes_per_s"]) < 200e6 / 8
    assert (tmp_path / "fabric.png").exists()


def test_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    options = "--size=1MB --methods=auto,broadcast --rounds=1 --idle=0 --device=cpu --json"
    command = [*torchrun, *meeting, "-m", "sparsesync", "bench", "sync", *options.split()]
    variables = environment(GLOO_SOCKET_IFNAME="lo")
    done = subprocess.run(command, capture_output=True, text=True, env=variables, timeout=200)
    assert done.returncode == 0, done.stderr
    (case,) = json.loads(done.stdout)["cases"]
    assert case["entries"][0]["transport"].startswith("ucx")


def test_with_the_variables_of_srun():
    common = {"SLURM_STEP_NUM_TASKS": "2", "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    common["MASTER_PORT"] = str(free_port())
    command = *arguments("benchmark-a-fabric.md", "sparsesync", "bench fabric"), *QUICK
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(started(*command, SLURM_PROCID=n, SLURM_LOCALID=n, **common))
            for n in "01"
        ]
        second, errors = ranks[1].communicate(timeout=200)
        assert ranks[1].returncode == 0, errors
        first, errors = ranks[0].communicate(timeout=60)
        assert ranks[0].returncode == 0, errors
    assert "cpu memory over ucx" in first
    assert second == ""


def test_a_batch_script_is_not_a_rank():
    assert launched({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}) is None


def test_ranks_end_when_the_command_is_killed():
    options = "--size", "1MB", "--methods", "broadcast", "--rate", "1gbit", "--rounds", 10_000
    with started("bench", "sync", *options, "--idle", 0, "--device", "cpu") as command:
        read_until(command.stderr, "round 1 of")
        children = children_of(command)
        command.send_signal(signal.SIGKILL)
    assert len(children) == 3  # two ranks, and what holds their namespace
    assert_ended(children)


def test_a_rollout_with_wrong_bits_gives_no_time(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    world = meet(Place(0, 1, 0, f"file://{tmp_path}/meeting", "127.0.0.1"), "cpu", None)
    try:
        entry = CaseEntry("careless", "broadcast", WorkloadSpec("dense-8b", 100_000))
        contender = sync.Contender(
            world, Case("", [entry], 1), entry, sync.Feed(world, entry.source)
        )
        monkeypatch.setattr(type(world), "gather", lambda _, ours: [ours, ["wrong", *ours[1:]]])
        with pytest.raises(sparsesync.MismatchError, match="careless, rank 1 has the wrong bits"):
            contender.sync()
    finally:
        torch.distributed.destroy_process_group()


def test_the_meter_adds_what_was_kept_to_a_passing_peak():
    meter = Meter(torch.device("cpu"))
    with meter.turn():
        kept = torch.ones(40_000_000, dtype=torch.uint8)
    unrelated = torch.ones(100_000_000, dtype=torch.uint8)
    with meter.turn():
        torch.ones(60_000_000, dtype=torch.uint8)
    assert meter.peak == pytest.approx(kept.nbytes + 60e6, rel=0.1)
    del unrelated


def test_rdma_counters_are_in_words(tmp_path):
    for card, words in ("mlx5_0", 10), ("mlx5_1", 5):
        counters = tmp_path / card / "ports/1/counters"
        counters.mkdir(parents=True)
        (counters / "port_xmit_data").write_text(f"{words}\n")
    assert links.sent_bytes("", rdma=True, ports=tmp_path) == 60


def test_costs_are_shown_against_their_references(tmp_path):
    result = invoke_json("bench", "costs", "--size", "8MB", "--out", tmp_path)
    assert_has_released_fields(result)
    assert max(result["step_bytes"]) < result["merged_bytes"] < sum(result["step_bytes"])
    assert 0 < result["repair_bytes"] < 1.01 * result["segment_bytes"]
    assert result["step_bytes"][-1] < result["resharded_bytes"] < result["dense_bytes"] / 10
    assert result["planning"]["most_pieces"] < result["planning"]["pieces"] / 100
    assert result["resuming"]["steps_back"] == 3
    assert 0 < result["resuming"]["bytes"] < 0.05 * result["dense_bytes"]
    assert 0.99 < result["joining"]["copy_bytes"] / result["dense_bytes"] < 1.5
    assert "repairing one flipped bit" in invoke("bench", "show", tmp_path / "costs.json")
