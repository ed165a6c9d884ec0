import json
import resource

import pytest
import typer
from typer.testing import CliRunner

from sparsesync.bindings.cli import doctor_checks
from sparsesync.bindings.cli.doctor import doctor
from sparsesync.bindings.cli.doctor_checks import Finding, Severity
from sparsesync.engine.transport import select
from sparsesync.engine.transport.ucx import process
from sparsesync.engine.transport.ucx.fabric import rdma_ports
from support.sysfs import add_adapter


def run(*arguments):
    app = typer.Typer()
    app.command()(doctor)
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def findings_of(result):
    report = json.loads(result.stdout)
    assert report["version"] == 1
    return {finding["check"]: finding for finding in report["findings"]}


def test_this_host_is_examined_with_a_real_transfer():
    result = run("--json")
    findings = findings_of(result)
    assert {"UCX", "transports", "RDMA", "memlock", "GPU", "GPUDirect", "CuPy"} < set(findings)
    assert "tcp/lo" in findings["transports"]["detail"]
    assert {findings[x]["status"] for x in ("transfer", "NIXL transfer", "host kernels")} == {"ok"}
    assert findings["transfer"]["detail"].startswith("4.19 MB of cpu memory")
    for finding in findings.values():
        assert set(finding) == {"check", "status", "detail", "remedy"}
        assert bool(finding["remedy"]) == (finding["status"] != "ok")


def test_rdma_hardware_that_ucx_does_not_use_is_a_problem(tmp_path, monkeypatch):
    add_adapter(tmp_path, "mlx5_0")
    monkeypatch.setenv("UCX_TLS", "tcp")
    for module in (doctor_checks, select):
        monkeypatch.setattr(module, "rdma_ports", lambda: rdma_ports(tmp_path))
    result = run("--json")
    finding = findings_of(result)["RDMA"]
    assert (result.exit_code, finding["status"]) == (1, "problem")
    assert "mlx5_0:1" in finding["detail"] and "UCX" in finding["remedy"]


def test_a_ucx_that_cannot_start_is_reported_beside_the_rest(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "[red]\x1b")
    result = run()
    assert result.exit_code == 1
    assert r"UCX_TLS=[red]\x1b" in result.stdout and "host kernels" in result.stdout


def test_a_bad_rule_is_reported_beside_the_rest(monkeypatch):
    monkeypatch.setenv("SPARSESYNC_PORTS", "all")
    findings = findings_of(run("--json"))
    assert findings["network"]["status"] == "problem" and "host kernels" in findings


def test_cuda_modules_that_ucx_could_not_load_are_a_problem(tmp_path, monkeypatch):
    (tmp_path / "ucx").mkdir()
    for name in "libuct_cuda", "libucm_cuda":
        (tmp_path / f"ucx/{name}.so.0").touch()
    monkeypatch.setattr(process, "loaded", lambda name: [name] * (name == "libuct_cuda"))
    (finding,) = doctor_checks.check_ucx_on_gpus(["cuda_copy/cuda"], tmp_path)
    assert "libucm_cuda" in finding.detail and "cuda-cudart" in finding.remedy


def test_notes_alone_do_not_fail(monkeypatch):
    note = Finding("GPU", Severity.NOTE, "none", "install one")
    monkeypatch.setattr(doctor_checks, "examine", lambda: [note])
    result = run()
    assert (result.exit_code, " ".join(result.stdout.split())) == (
        0,
        "note GPU none -> install one",
    )


def test_a_port_that_is_down_is_a_problem_only_if_all_are(tmp_path):
    add_adapter(tmp_path, "mlx5_0", state="2: INIT")
    (finding,) = doctor_checks.check_ports(rdma_ports(tmp_path))
    assert finding.status is Severity.PROBLEM and "subnet manager" in finding.remedy
    add_adapter(tmp_path, "mlx5_1")
    assert [finding.status for finding in doctor_checks.check_ports(rdma_ports(tmp_path))] == [
        Severity.NOTE,
        Severity.OK,
    ]


def test_memlock_matters_with_rdma():
    assert doctor_checks.check_memlock(resource.RLIM_INFINITY, True).status is Severity.OK
    assert doctor_checks.check_memlock(8 << 20, False).status is Severity.NOTE
    assert doctor_checks.check_memlock(8 << 20, True).status is Severity.PROBLEM


def test_gpudirect_needs_peer_memory_or_dma_buf(tmp_path):
    assert "modprobe nvidia_peermem" in doctor_checks.check_gpudirect(True, False, tmp_path).remedy
    assert doctor_checks.check_gpudirect(True, True, tmp_path).status is Severity.OK
    (tmp_path / "module/nvidia_peermem").mkdir(parents=True)
    assert doctor_checks.check_gpudirect(True, False, tmp_path).status is Severity.OK


@pytest.mark.parametrize(
    ("torch_cuda", "installed", "status", "remedy"),
    [
        ("12.8", ["cupy-cuda12x", "ucxx-cu12", "libucxx-cu13"], "ok", ""),
        ("12.8", ["cupy", "ucxx"], "ok", ""),
        ("12.8", ["cupy-cuda13x", "ucxx-cu13"], "problem", "sparsesync[cu12]"),
        ("13.0", ["cupy", "cupy-cuda13x", "ucxx-cu12", "ucxx-cu13"], "problem", "uninstall"),
        ("13.0", [], "problem", "sparsesync[cu13]"),
        (None, [], "note", "pip install"),
    ],
)
def test_cuda_builds_must_match_torchs(torch_cuda, installed, status, remedy):
    cupy, ucxx = doctor_checks.check_cuda_builds(torch_cuda, dict.fromkeys(installed, "1.0"))
    assert cupy.status == ucxx.status == status
    assert remedy in cupy.remedy and remedy in ucxx.remedy
