import pytest
import torch
from compatibility.fields import assert_has_released_fields

import sparsesync
from sparsesync.bench.codec import try_encoder
from sparsesync.bench.encoders import Fireworks, IndexValue, encoders_for
from sparsesync.bench.model import ModelSpec, Spec
from sparsesync.bench.stages import Stages
from sparsesync.kernels.format import Form
from support.command import invoke, invoke_json

CPU = torch.device("cpu")


def pair(dtype, density):
    """Random bits, so NaNs too, with a small tensor of another dtype beside the main one."""
    specs = [Spec("a", (40, 1000), dtype), Spec("b", (16,), "uint8")]
    old, dice = ModelSpec.zeros(specs, CPU), torch.Generator().manual_seed(0)
    old.buffer.random_(generator=dice)
    new = old.clone()
    changed = torch.rand(len(new.buffer), generator=dice) < density
    new.buffer[changed] = torch.empty_like(new.buffer).random_(generator=dice)[changed]
    return old, new


@pytest.mark.parametrize("density", [0, 0.001, 1])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "bfloat16", "float32", "int64"])
def test_every_encoder_is_exact(dtype, density):
    old, new = pair(dtype, density)
    for name, encoder in encoders_for(CPU)[0].items():
        if not isinstance(encoder, Fireworks):
            target = ModelSpec.zeros(old.specs, CPU)
            try_encoder(name, encoder, old, new, target)
            assert torch.equal(target.buffer, new.buffer)
    for form in Form.COMPACT, Form.PLAIN:
        stages = Stages(new, old.clone(), old.clone())
        stages.run(form)
        assert stages.snapshot.hash() == stages.replica.hash() == new.hash()


def test_wrong_bits_give_no_time():
    class Lossy(IndexValue):
        def apply(self, model, delta):
            super().apply(model, [(indices[1:], values[1:]) for indices, values in delta])

    old, new = pair("bfloat16", 0.01)
    with pytest.raises(sparsesync.MismatchError, match="lossy did not reproduce"):
        try_encoder("lossy", Lossy(), old, new, old.clone())


def test_the_command(tmp_path):
    options = "--size", "2MB", "--rounds", 2, "--device", "cpu", "--out", tmp_path
    result = invoke_json("bench", "codec", *options)
    assert_has_released_fields(result)
    (run,) = result["runs"]
    nbytes = {name: found["nbytes"][0] for name, found in run["encoders"].items()}
    assert nbytes["index + value"] == 6 * run["changed"]
    assert min(run["entropies"].values()) < nbytes["sparsesync"] < nbytes["gaps + zigzag + zstd"]
    assert nbytes["gaps + zigzag + zstd"] < nbytes["XOR + zstd"] < nbytes["index + value"]
    assert len(run["stages"]["pack_s"]) == len(run["copy_s"]) == 2
    assert result["machines"][0]["versions"]["torch"] == torch.__version__
    assert (tmp_path / "codec-1-cpu.png").exists()
    assert "entropy, given the exponent" in invoke("bench", "show", tmp_path / "codec.json")


@pytest.mark.gpu
def test_the_command_on_a_gpu():
    (run,) = invoke_json("bench", "codec", "--size", "64MB", "--device", "cuda", "--rounds", 1)[
        "runs"
    ]
    assert run["device"] == "cuda"
    assert run["encoders"]["sparsesync"]["nbytes"][0] < 1.1 * run["changed"]
