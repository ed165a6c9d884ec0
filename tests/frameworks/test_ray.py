import re


def test_the_example_keeps_rollout_actors_at_the_trainers_bits(python):
    # The example exits with an error if the actors' own SHA-256 of their weights ever differ.
    output = python("ray_actors.py", "--steps=2", "--rollouts=2")
    steps = re.findall(
        r"(\d+) values changed, (\d+) of (\d+) bytes sent, 2 .* sha256 (\w+)", output
    )
    assert len({sha256 for *_, sha256 in steps}) == len(steps) == 3
    for changed, sent, dense, _ in steps[1:]:
        assert int(changed) > 0 and int(sent) < int(dense) / 10
    assert "Started a local Ray instance" in output and "View the dashboard" not in output
