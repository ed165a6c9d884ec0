"""The cost model, on costs whose answers can be worked out by hand, and its commands."""

import json
import math

import pytest

import sparsesync
from sparsesync.bench import calibration, cost_model, gpu_figures, what_if
from sparsesync.bench.cost_model import DeviceCosts, ModelledPool, ModelledTrainer, Overheads
from sparsesync.bench.trials import Steps
from sparsesync.bench.workload import WorkloadSpec
from support import command

SMALL = "--size", "4MB", "--rounds", "1"


def device(kind="cpu", overheads=None, **measures):
    table = dict.fromkeys(cost_model.MEASURES, (0, 0)) | measures
    return DeviceCosts(kind, dict.fromkeys(cost_model.FORMS, table), overheads or Overheads())


def predict(trainer, *pools, **options):
    return cost_model.predict(trainer, 1e10, 5e7, pools, **options)


def test_a_sync_is_the_slowest_stage_plus_the_commit():
    costs = device(capture=(1e-10, 0), unpack=(2e-10, 0), commit=(0, 1e-8), wire_bytes=(0, 1))
    trainer = ModelledTrainer(costs)
    fast, slow = predict(trainer, ModelledPool(None), ModelledPool(1e7, round_trip_s=1))
    assert fast.seconds == pytest.approx(2 + 0.5, rel=0.01)
    assert slow.seconds == pytest.approx(40 + 0.5 + 2, rel=0.01)
    assert (fast.bottleneck, slow.bottleneck) == ("the engines' kernels", "the link")
    (crowded,) = predict(trainer, ModelledPool(None), cores=1)
    assert (crowded.seconds, crowded.bottleneck) == (pytest.approx(3.5), "the shared cores")
    (shared,) = predict(trainer, ModelledPool(1e7, engines=3))
    assert shared.seconds == pytest.approx(120.5, rel=0.01)


def test_plain_packs_first_unless_its_link_is_slow():
    trainer = ModelledTrainer(device(pack=(1e-10, 0), wire_bytes=(0, 1)))
    both = predict(trainer, ModelledPool(None, "plain"), ModelledPool(None))
    assert [one.seconds for one in both] == pytest.approx([1, 2], rel=0.02)
    _, compact = predict(trainer, ModelledPool(1e6, "plain"), ModelledPool(None))
    assert compact.seconds < 1.1


def test_ranks_divide_the_kernels_and_multiply_the_links():
    kernels = {"capture": (1e-10, 0), "commit": (1e-10, 0)}
    (ideal,) = predict(
        ModelledTrainer(device("cuda", **kernels), 100), ModelledPool(None, ranks=10)
    )
    assert ideal.seconds == pytest.approx(0.01 + 0.1)
    costs = device("cuda", Overheads(engine_call_s=0.003, link_s=0.001), **kernels)
    (real,) = predict(ModelledTrainer(costs, 100), ModelledPool(None, ranks=10))
    assert real.seconds == pytest.approx(ideal.seconds + 100 * (0.001 + 0.003), rel=0.01)
    assert real.bottleneck == "the engines' Python"


def test_an_engine_unpacks_what_one_link_brought_while_it_receives_from_the_next():
    costs = device("cuda", Overheads(engine_call_s=0.01), unpack=(1e-10, 0))
    (found,) = predict(ModelledTrainer(costs, 100), ModelledPool(None))
    assert found.seconds == pytest.approx(1, rel=0.02)


def test_engines_share_a_call_but_not_its_send():
    trainer = ModelledTrainer(device("cuda", Overheads(trainer_call_s=1, send_s=0.1)))
    found = [predict(trainer, ModelledPool(None, engines=count))[0].seconds for count in (1, 20)]
    assert found == pytest.approx([1.1, 3])


def test_one_coordinator_serves_every_rank_and_every_ballot():
    trainer = ModelledTrainer(device("cuda", Overheads(coordinator_s=0.01)), 100)
    (found,) = predict(trainer, ModelledPool(None, engines=5, ranks=10))
    assert (found.seconds, found.bottleneck) == (pytest.approx(2.01), "the coordinator")


def test_a_sharded_engine_pays_a_round_trip_for_each_ballot():
    pools = (ModelledPool(None, round_trip_s=1, ranks=ranks) for ranks in (1, 8))
    assert [one.seconds for one in predict(ModelledTrainer(device()), *pools)] == [2, 5]


def test_all_pools_share_the_trainers_nics():
    trainer = ModelledTrainer(device(wire_bytes=(0, 1)), bits_per_s=4e8)
    for found in predict(trainer, ModelledPool(None, engines=3), ModelledPool(None)):
        assert (found.seconds, found.bottleneck) == (pytest.approx(4), "the trainer's NICs")


def test_a_pool_behind_a_slow_link_leaves_the_trainers_nics_to_the_others():
    trainer = ModelledTrainer(device(wire_bytes=(0, 1)), bits_per_s=5e8)
    near, far = predict(trainer, ModelledPool(None), ModelledPool(1e8, engines=100))
    assert (near.seconds, far.seconds) == pytest.approx((4e8 / (5e8 - 1e8), 400), rel=0.01)


def test_packing_grows_with_an_engines_ranks_and_not_with_the_engines():
    trainer = ModelledTrainer(
        device(pack=(1e-10, 0), pack_halves=(2e-10, 0), pack_further=(0, 1e-8))
    )
    pools = (
        ModelledPool(None),
        ModelledPool(None, ranks=2),
        ModelledPool(None, ranks=8),
        ModelledPool(None, engines=5, ranks=8),
    )
    found = [predict(trainer, pool)[0].seconds for pool in pools]
    assert found == pytest.approx([1, 2, 2 + 6 * 0.5, 2 + 6 * 0.5])


@pytest.mark.parametrize(
    ("small_s", "large_s", "line"),
    [(3, 12, [0.02, 0.1]), (13, 12, [0.12, 0]), (0, 12, [0, 0.12]), (-1, -2, [0, 0])],
)
def test_a_noisy_calibration_keeps_the_larger_steps_cost_and_none_below_zero(
    small_s, large_s, line
):
    assert calibration._line(100, (10, small_s), (100, large_s)) == pytest.approx(line)


def measured(**changes):
    sizes = {"dense_bytes": 2000, "elements": 1000, "changed": 10}
    return {"format": 1, **device(capture=(1e-9, 0)).to_result(), **sizes, **changes}


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    "changes",
    [
        {"costs": device(pack=(math.nan, 0)).costs},
        {"costs": device(commit=(0, -1)).costs},
        {"overheads": {"link_s": math.inf}},
        {"changed": math.nan},
        {"dense_bytes": -1},
        {"workload": " " * what_if.MAX_FILE_BYTES},
    ],
)
def test_a_damaged_measurement_is_refused(changes, tmp_path):
    path = tmp_path / "device.json"
    path.write_text(json.dumps(measured(**changes)))
    with pytest.raises(sparsesync.FormatError, match=r"device\.json is not"):
        command.invoke("tune", "--from", path, "--engines=ranks=8")


def test_a_prediction_says_whose_times_it_used(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "cpu.json").write_text(json.dumps(measured()))
    (tmp_path / "gpu.json").write_text(json.dumps(measured(device="cuda")))
    asked = "tune", "--from", tmp_path / "cpu.json", "--trainer=ranks=64"
    shown = command.invoke(*asked, "--engines=device=~/gpu.json", "--engines=device=h100")
    for part in "64 trainer ranks (measured cpu)", "1 x 1 (measured cuda)", "(h100 stand-in)":
        assert part in shown
    with pytest.raises(sparsesync.UsageError, match="nics= needs the rate"):
        command.invoke(*asked, "--engines=nics=2")


def test_the_stand_in_for_an_h200_gives_back_what_was_measured():
    h200, stages = gpu_figures.stand_in("h200", device()), ("capture", "pack", "unpack", "commit")
    for changed, total_s in (0.0089 * 8.03e9, 0.0372), (5 * 0.0089 * 8.03e9, 0.077):
        found_s = sum(h200.cost("compact", stage, 16.06e9, changed) for stage in stages)
        assert found_s == pytest.approx(total_s, rel=0.01)


def test_a_cluster_is_predicted_from_the_devices_of_its_pools(tmp_path):
    assert "engine call" in command.invoke("tune", *SMALL, "--measure", "--out", tmp_path)
    measured = tmp_path / "device.json"
    result = json.loads(measured.read_text())
    step = result["dense_bytes"], result["changed"]
    old, new = (end.words for end in Steps(WorkloadSpec("dense-8b", 4_000_000)).ends)
    assert result["changed"] == (old != new).sum()
    compact, plain = (DeviceCosts.of(result).cost(form, "host", *step) for form in cost_model.FORMS)
    assert plain > 4 * compact > 0
    cluster = [
        *("tune", "--from", measured, "--what-if=size=212GB"),
        "--trainer=ranks=64,rate=400gbit,device=H100",
        "--engines=name=near,count=8,ranks=8,rate=400gbit,device=h100",
        f"--engines=name=far,count=4,ranks=8,link=10mbit,rtt=80ms,transport=tcp,device={measured}",
    ]
    (answer,) = command.invoke_json(*cluster)
    near, far = answer["pools"]
    assert near["dense_s"] == pytest.approx(212e9 / (8 * 50e9))
    assert near["wire_bytes"] < 212e9 / 100
    assert (far["bottleneck"], far["relay"], near["relay"]) == ("the link", True, False)
    assert far["seconds"] > 4 * 8 * far["wire_bytes"] / 1e7
    assert far["settings"]["bucket_size"] < near["settings"]["bucket_size"]
    shown = command.invoke(*cluster)
    assert "Modelled, not measured" in shown
    assert "through a relay" in shown


def test_the_model_is_set_beside_real_clusters(tmp_path):
    asked = "--cluster=rate=20mbit", "--cluster=trainer_ranks=2,engine_ranks=2"
    shown = command.invoke("bench", "model", *SMALL, *asked, "--out", tmp_path)
    assert "2 to 1 x 2 ranks, unshaped" in shown
    limited, _ = json.loads((tmp_path / "model.json").read_text())["clusters"]
    assert limited["cluster"] == "1 to 1 x 1 ranks, 20 Mbit/s"
    # 1% of two million weights change, and each takes most of a byte.
    assert min(limited["modelled_s"]) > 8 * 0.5 * 20_000 / 20e6
    assert len(limited["measured_s"]) == 1
