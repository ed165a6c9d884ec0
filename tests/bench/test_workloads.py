import math

import pytest
import torch
from compatibility.fields import assert_has_released_fields
from safetensors.torch import save_file

import sparsesync
from sparsesync.bench import changes, units
from sparsesync.bench.figures import paired, percentile
from sparsesync.bench.model import ModelSpec, Spec, nbytes_of
from sparsesync.bench.shapes import scaled
from sparsesync.bench.workload import WorkloadSpec, back_and_forth, last_step, open_workload
from support.command import invoke, invoke_json

CPU = torch.device("cpu")
SMALL = {"name": "dense-8b", "size": 1_000_000}

# `sparsesync bench workload` on step 24 of a GRPO run of SmolLM2-135M-Instruct, with AdamW at 1e-5:
# the share of the weights at each exponent, and the share of those that changed.
REAL_SCALE, REAL_RATE = 0.16, 1e-5
REAL = {
    -16: (0.0000791, 0.886),
    -14: (0.000319, 0.790),
    -12: (0.00127, 0.586),
    -10: (0.00510, 0.227),
    -8: (0.0203, 0.0565),
    -6: (0.0796, 0.0141),
}


def test_the_simulation_resembles_a_real_run():
    rows = changes.simulated_profile(REAL_SCALE, REAL_RATE).by_exponent()
    simulated = {row["exponent"]: (row["share"], row["chance"]) for row in rows}
    for exponent, real in REAL.items():
        assert simulated[exponent] == pytest.approx(real, rel=0.2)


@pytest.mark.parametrize("density", [0.002, 0.01, 0.3])
def test_the_simulation_has_the_density_asked_for(density):
    old, new = last_step(open_workload(WorkloadSpec(**SMALL, density=density)), CPU)
    assert changes.profile(old, new).density == pytest.approx(density, rel=0.12)


def test_shapes_keep_their_tensor_count_at_any_size():
    assert nbytes_of(scaled("dense-8b", 10**12)) == 2 * 8_030_261_248
    for name, count in ("dense-8b", 291), ("moe-50k", 49_795):
        specs = scaled(name, 256_000_000)
        assert len(specs) == count
        assert nbytes_of(specs) == pytest.approx(256e6, rel=0.05)


def test_variations_keep_what_they_do_not_vary():
    _, plain = last_step(open_workload(WorkloadSpec(**SMALL)), CPU)
    _, tripled = last_step(open_workload(WorkloadSpec(**SMALL, copies=3)), CPU)
    assert torch.equal(tripled.buffer, plain.buffer.repeat(3))
    _, recut = last_step(open_workload(WorkloadSpec(**SMALL, tensors=1000)), CPU)
    assert len(recut.tensors) == 1000
    assert recut.hash() == plain.hash()
    old, new = last_step(open_workload(WorkloadSpec(**SMALL, scrambled=True)), CPU)
    for name, tensor in old.tensors.items():
        assert (tensor.view(torch.int16) != new.tensors[name].view(torch.int16)).all()


def test_the_walk_moves_one_step_at_a_time():
    assert [back_and_forth(index, 3) for index in range(7)] == [0, 1, 2, 1, 0, 1, 2]
    assert [back_and_forth(index, 2) for index in range(4)] == [0, 1, 0, 1]


def test_entropy_of_a_known_step():
    old = ModelSpec([Spec("w", (4096,), "bfloat16")], torch.ones(4096).bfloat16().view(torch.uint8))
    old.tensors["w"][2048:] = 4
    new = old.clone()
    new.words[:1024] += 1
    no_context = 4096 * -(0.25 * math.log2(0.25) + 0.75 * math.log2(0.75)) / 8
    assert list(changes.profile(old, new).entropies().values()) == pytest.approx([no_context, 256])


def test_steps_are_in_natural_order_and_may_be_sharded(tmp_path):
    for step in 10, 9:
        (tmp_path / f"step-{step}").mkdir()
        for name in "ab":
            path = tmp_path / f"step-{step}/{name}.safetensors"
            save_file({name: torch.full((3,), step)}, path)
    old, new = last_step(open_workload(WorkloadSpec(str(tmp_path))), CPU)
    assert (old.tensors["b"].tolist(), new.tensors["a"].tolist()) == ([9] * 3, [10] * 3)


def test_bad_folders_are_refused_by_name(tmp_path):
    def attempt(error, words, folder=tmp_path):
        with pytest.raises(error, match=words):
            invoke("bench", "workload", folder)

    attempt(sparsesync.UsageError, "neither a folder", tmp_path / "missing")
    save_file({"w": torch.ones(4)}, tmp_path / "1.safetensors")
    attempt(sparsesync.UsageError, "holds 1 safetensors")
    (tmp_path / "2.safetensors").write_bytes(b"not a checkpoint")
    attempt(sparsesync.FormatError, "2.safetensors is not a safetensors file")
    save_file({"w": torch.ones(5)}, tmp_path / "2.safetensors")
    attempt(sparsesync.MismatchError, r"does not match .*\n  w")
    save_file({"w": torch.ones(4)}, tmp_path / "2.safetensors")
    attempt(sparsesync.UsageError, "nothing changes")


def test_a_recorded_run_is_a_workload(tmp_path):
    record = "bench", "record", tmp_path, "--model", "built-in", "--warmup", 1, "--steps", 1
    invoke(*record)
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["step-001", "step-002"]
    result = invoke_json("bench", "workload", tmp_path, "--out", tmp_path / "out")
    assert_has_released_fields(result)
    assert 0.01 < result["density"] < 0.3
    assert result["simulated"]
    assert (tmp_path / "out/workload.png").exists()
    with pytest.raises(sparsesync.UsageError, match="already holds"):
        invoke(*record)


def test_quantities():
    assert units.several(units.rate, "200mbit, 1 Gbit/s,unshaped") == [2e8, 1e9, None]
    assert units.several(units.nbytes, "64,4KiB,1.5GB") == [64, 4096, 1_500_000_000]
    assert units.several(units.share, "1%,1e-3") == [0.01, 0.001]
    assert (units.rate("50 MB/s"), units.rate("200MBIT"), units.nbytes("4M")) == (4e8, 2e8, 4e6)
    assert (units.nbytes("1e6"), units.nbytes(".5gb"), units.seconds("80 MS")) == (1e6, 5e8, 0.08)
    for parse in units.rate, units.nbytes, units.share, units.count:
        for text in "", "0", "-1", "nan", "1e999", "fast":
            with pytest.raises(sparsesync.UsageError):
                parse(text)


def test_ratios_are_taken_within_a_round():
    assert paired([2, 30, 400], [1, 10, 100, 7]) == (3, 2, 4, 3)
    assert (percentile(range(1, 201), 99), percentile([3, 1, 2], 99)) == (198, 3)
