from support.command import invoke, invoke_json


def test_diff_and_connecting_are_measured(tmp_path):
    result = invoke_json("bench", "tensors", "--count", 300, "--rounds", 2, "--out", tmp_path)
    assert [row["rounds"] for row in result["targets"]] == [2, 2]
    assert min(result["diff_s"] + result["equal_s"]) > 0
    assert "300 tensors" in invoke("bench", "show", tmp_path / "tensors.json")
