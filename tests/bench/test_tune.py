"""`sparsesync tune` and the pools benchmark. No time is asserted of a real run."""

import functools
import json
from pathlib import Path

import pytest
from compatibility.fields import assert_has_released_fields

import sparsesync
from docs import pages
from sparsesync.bench import sweep, tune
from sparsesync.control.core.pools import Pool
from sparsesync.control.profile import load_profile
from support import command

GOLDEN = Path(__file__).parent / "golden" / "profile.toml"
SMALL = "--size", "4MB", "--rounds", "1"


def test_the_profile_fixes_only_clear_gains():
    def pool(best, best_s):
        return {"best": best, "best_s": [best_s] * 3, "automatic_s": [1.0, 1.0, 5.0]}

    pools = {
        "near": pool({"encoding": "plain"}, 0.99),
        'eu "west"\n[x]': pool({"encoding": "compact", "bucket_size": "64KiB", "streams": 4}, 0.8),
    }
    text = tune.profile_text({"workload": "run\n7", "emulated": False, "pools": pools})
    assert text == GOLDEN.read_text()
    assert load_profile(GOLDEN) == {
        "near": Pool(),
        'eu "west"\n[x]': Pool(encoding="compact", bucket_size=65536, streams=4),
    }


def test_a_sweep_of_real_pools(tmp_path):
    (tmp_path / "profile.toml").write_text("# edited\n")
    typed = functools.partial(pages.arguments, "mixed-pool.md", "sparsesync")
    sweeping = *typed("--listen", {"0.0.0.0:7400": "127.0.0.1:0"}), *SMALL, "--out", tmp_path
    with command.started(*sweeping, "--what-if", "size=16GB,rate=200mbit") as tuner:
        address = next(line for line in tuner.stderr if "waiting at" in line).split()[3]
        places = {"trainer:7400": address}
        with (
            command.started(*typed("near", places)) as near,
            command.started(*typed("far", places | {"far": "[far]"}), "--transport=tcp") as far,
        ):
            output, errors = tuner.communicate(timeout=200)
            assert (tuner.returncode, near.wait(60), far.wait(60)) == (0, 0, 0), errors
    assert "Pool [far]" in output
    assert "Modelled, not measured" in output
    assert load_profile(tmp_path / "profile.toml").keys() == {"near", "[far]"}
    assert (tmp_path / "profile.toml.old").read_text() == "# edited\n"
    assert (tmp_path / "tune.png").read_bytes().startswith(b"\x89PNG")

    saved = tmp_path / "tune.json"
    result = json.loads(saved.read_text())
    as_recorded = {name.strip("[]"): pool for name, pool in result["pools"].items()}
    # The recorded sweep was emulated, and only those have ever counted the cores.
    assert_has_released_fields(result | {"pools": as_recorded}, but=[".cores"])
    for name, pool in result["pools"].items():
        compact, plain, *others = pool["swept"]
        assert plain["wire_bytes"] > 4 * compact["wire_bytes"]
        assert any("transport" in row["settings"] for row in others) == (name == "near")
    assert "Pool near" in command.invoke("bench", "show", saved)
    questions = "--what-if=size=16GB,rate=10mbit", "--what-if=size=16GB,rate=10mbit,density=2%"
    one, two = (
        a["forms"]["compact"] for a in command.invoke_json("tune", "--from", saved, *questions)
    )
    assert one["seconds"] >= 8 * one["wire_bytes"] / 1e7
    assert two["wire_bytes"] > 1.5 * one["wire_bytes"]


def test_the_pools_benchmark_measures_every_ratio():
    result = command.invoke_json("bench", "pools", *SMALL)
    assert_has_released_fields(result)
    rows = {row["measure"]: row["median"] for row in result["targets"]}
    assert len(rows) == 11
    # Eight subscribers' worth, or the plain form, would be several times one update's bytes.
    assert 1 <= rows["slow link's bytes / one update's, 8 behind a relay"] < 8
    assert result["full_copy"]["wire_bytes"]["far"] < 0.9 * result["dense_bytes"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give one of"),
        (["--listen=127.0.0.1:0", "--emulate=1gbit"], "give one of"),
        (["--emulate=a=1gbit,a=2gbit"], "a name of its own"),
        (["--emulate=fast"], "'fast' is not"),
        (["--what-if=sise=1GB"], "did you mean 'size'"),
        (["--trainer=ranks=8", "--what-if=size=1GB"], "--trainer needs --engines"),
        (["--engines=ranks=8,ranks=4"], "ranks is given twice"),
        (["--engines=device=b300"], "neither a file nor one of h200, h100"),
        (["--engines=count=2", "--what-if=rate=1gbit"], "only size and density, not rate"),
        (["--what-if=rtt=80"], "'80' is not a time"),
        (["--what-if=size=1GB", "--from", GOLDEN], "is not the tune.json"),
    ],
)
def test_bad_options_are_named(arguments, cause):
    with pytest.raises(sparsesync.Error, match=cause):
        command.invoke("tune", *arguments)


def test_bench_sync_takes_one_pool_of_a_profile(tmp_path):
    path = tmp_path / "profile.toml"
    path.write_text('[pools.far]\nencoding = "dense"\nrate = "8gbit"\n')
    options = *SMALL, "--methods=auto,compact", "--idle=0", "--profile", path, "--pool=far"
    auto, compact = command.invoke_json("bench", "sync", *options)["cases"][0]["entries"]
    assert auto["wire_bytes"][0] > auto["dense_bytes"] / 2 > 10 * compact["wire_bytes"][0]
    with pytest.raises(sparsesync.UsageError, match="did you mean 'far'"):
        sweep.pool_settings(path, "fra")
