import pytest
import torch

from sparsesync.kernels.host import whereabouts as module
from sparsesync.kernels.host.whereabouts import whereabouts

CHANGES = {
    "address": lambda t: t.clone(),
    "offset": lambda t: t.as_strided(t.shape, t.stride(), 1),
    "strides": lambda t: t.T,
    "shape": lambda t: t[:3],
    "dims": lambda t: t[None],
    "dtype": lambda t: t.view(torch.float16),
    "class": torch.nn.Parameter,
}


@pytest.fixture(autouse=True, params=["native", "older torch"])
def reader(request, monkeypatch):
    if request.param != "native":
        monkeypatch.setattr(module, "_TABLE", None)
    assert isinstance(whereabouts([torch.ones(1)]), bytes) == (request.param == "native")


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_every_kind_of_move_shows(change):
    scalar, tensor = torch.ones(()), torch.zeros(20, dtype=torch.bfloat16)[:16].view(4, 4)
    before = whereabouts([scalar, tensor])
    assert whereabouts([scalar, tensor.add_(1).detach()]) == before
    assert whereabouts([scalar, change(tensor)]) != before


@pytest.mark.parametrize("odd", [3, None, torch.ones(2).to_sparse()], ids=str)
def test_what_has_no_address_never_seems_unmoved(odd):
    assert whereabouts([odd]) != whereabouts([odd])
