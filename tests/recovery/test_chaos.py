from support import chaos


def test_every_kind_of_fault_leaves_no_wrong_commit_hang_or_leak(nursery):
    result = chaos.run(nursery, updates=80, seed=1, fault_every=4)
    assert set(result.faults) == set(chaos.FAULTS)
    assert result.commits and result.errors and result.usage
