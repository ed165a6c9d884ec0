import pytest

from sparsesync import UsageError
from sparsesync.control.core.pools import Pool
from sparsesync.control.core.quantities import parse_rate, parse_size
from sparsesync.control.profile import load_profile

PROFILE = """\
version = 1

[pools.near]  # bucket_size is tuned
bucket_size = "4MiB"
encoding = "plain"

[pools."eu-west"]
bucket_size = "64 kB"
rate = "200mbit"
staleness = "free"
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_profile_loads_however_it_was_saved(tmp_path, encoding, newline):
    (path := tmp_path / "my profile.toml").write_bytes(
        PROFILE.replace("\n", newline).encode(encoding)
    )
    assert load_profile(path) == {
        "near": Pool(bucket_size=4 << 20, encoding="plain"),
        "eu-west": Pool(bucket_size=64_000, rate=25e6, staleness="free"),
    }


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        (
            'bucket_size = "64',
            'buket_size = "64',
            "line 8: .*'buket_size': did you mean 'bucket_size'",
        ),
        ('"64 kB"', '"64 kg"', "line 8: bucket_size must be a size"),
        ('"plain"', '"plane"', "line 5: encoding .*did you mean 'plain'"),
        ('"200mbit"', "200", "line 9: rate must be a rate"),
        ('"4MiB"', "4MiB", "line 4.*need quotes"),
        ("pools.near", "pool.near", "line 3: .*did you mean 'pools'"),
        ("version = 1", "version = 2", "line 1: this release reads 1"),
    ],
)
def test_a_typo_is_located(tmp_path, right, wrong, message):
    (path := tmp_path / "profile.toml").write_text(PROFILE.replace(right, wrong))
    with pytest.raises(UsageError, match=message):
        load_profile(path)


def test_units():
    assert [parse_size(s) for s in ("4MiB", "4 MB", "1.5kib", 12, "12")] == [
        4 << 20,
        4e6,
        1536,
        12,
        12,
    ]
    assert [parse_rate(r) for r in ("1 Gbit/s", "1Gbps", "1 Gb/s", "125 MB/s")] == [125e6] * 4
    for ambiguous in ("100", "100 mb/s", "100 MB", "0mbit"):
        with pytest.raises(UsageError):
            parse_rate(ambiguous)
