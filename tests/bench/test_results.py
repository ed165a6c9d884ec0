import json
from pathlib import Path

import pytest

import sparsesync
from support.command import invoke

GOLDEN = Path(__file__).with_name("sync-v1.json")


def test_a_result_of_format_1_is_still_read():
    (row, _) = (line for line in invoke("bench", "show", GOLDEN).splitlines() if "dense br" in line)
    assert row.split()[2:4] == ["1.3", "s"]
    assert " 14 (13 to 14.9) " in row


def test_names_stay_text_in_tables_and_plots(tmp_path):
    result = json.loads(GOLDEN.read_text())
    for entry in result["cases"][0]["entries"]:
        entry["workload"] = "[bold]$\\broken{$\x1b[2J"
    (tmp_path / "odd.json").write_text(json.dumps(result))
    assert "[bold]$\\broken{$\\x1b[2J" in invoke(
        "bench", "show", tmp_path / "odd.json", "--out", tmp_path
    )
    assert (tmp_path / "sync.png").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "Expecting value"), ('{"format": 2}', "format is 2"), ('{"format": 1}', "it has no")],
)
def test_other_files_are_refused(tmp_path, text, cause):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(sparsesync.FormatError, match=cause):
        invoke("bench", "show", tmp_path / "other.json")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--methods fast", "not a method"),
        ("--rate 5", "not 'unshaped' or a rate"),
        ("--subscribers 0", "not a count"),
        ("--bucket-size 1", "bucket"),
        ("--transport udp", "transport must be"),
        ("--size 10TB moe-50k", "there is memory for"),
    ],
)
def test_bad_options_fail_before_any_process_starts(options, cause):
    with pytest.raises(sparsesync.UsageError, match=cause):
        invoke("bench", "sync", *options.split())
