"""The checkpoint engine under the real verl. `.ci/verl` runs this; plain pytest passes it by."""

import asyncio
import re

import pytest
import torch
import verl_sync
from local_ray import local_ray, ray
from verl.checkpoint_engine import CheckpointEngineManager, CheckpointEngineRegistry
from verl.utils.import_utils import import_external_libs

import sparsesync


@pytest.mark.timeout(900)
def test_verls_manager_syncs_an_fsdp2_actor_while_replicas_come_and_go(capsys):
    # As when it is run as a script: the workers get its classes by value.
    ray.cloudpickle.register_pickle_by_value(verl_sync)
    with local_ray(cpus=5) as folder:
        actor, (first, second) = verl_sync.start(folder)
        verl_sync.train(actor, [first], steps=2)
        sizes = re.findall(r"(\d+) of (\d+) bytes", capsys.readouterr().out)
        shares = [int(sent) / int(dense) for sent, dense in sizes]
        assert len(shares) == 3 and shares[0] > 0.5 and max(shares[1:]) < 0.1

        manager = CheckpointEngineManager(verl_sync.CONFIG, actor, [first])
        manager.add_replicas([second])
        actor.train()
        assert manager.update_weights()["sparsesync/committed"] == 2
        before = actor.fingerprint()[0]
        assert first.fingerprint() == second.fingerprint() == before

        manager.remove_replicas([first])
        actor.train()
        manager.update_weights(global_steps=0)
        assert first.fingerprint() == before != actor.fingerprint()[0] == second.fingerprint()

        manager.add_replicas([first])
        actor.train()
        metrics = manager.update_weights(global_steps=0)
        assert first.fingerprint() == second.fingerprint() == actor.fingerprint()[0]
        assert metrics["sparsesync/wire_bytes"] < metrics["sparsesync/dense_bytes"] / 10


@pytest.fixture
def new():
    import_external_libs("sparsesync.bindings.verl")
    engines = []

    def new(**options):
        options = {"host": "127.0.0.1", "timeout": 60} | options
        engines.append(CheckpointEngineRegistry.new("sparsesync", bucket_size=1 << 31, **options))
        return engines[-1]

    yield new
    for engine in engines:
        engine.close()


def meet(actor, rollouts):
    metadata = [engine.prepare() for engine in (actor, *rollouts)]
    topology = CheckpointEngineRegistry.get("sparsesync").build_topology(1, len(rollouts), metadata)
    for engines, arguments in zip(([actor], rollouts), topology, strict=True):
        for rank, engine in enumerate(engines):
            engine.init_process_group(**{name: each[rank] for name, each in arguments.items()})
    return topology


async def sync(actor, rollouts, weights, head_start_s=0):
    async def send():
        await asyncio.sleep(head_start_s)
        return await actor.send_weights(iter(weights.items()))

    async def receive(engine):
        return {name: tensor.clone() async for name, tensor in engine.receive_weights()}

    meet(actor, rollouts)
    metrics, *received = await asyncio.gather(send(), *map(receive, rollouts))
    for engine in (actor, *rollouts):
        engine.finalize()
    return metrics, *map(bits, received)


def bits(tensors):
    return {
        name: (t.dtype, t.shape, t.reshape(-1).view(torch.uint8).numpy().tobytes())
        for name, t in tensors.items()
    }


def served(seed):
    return {"w": torch.randn(512, 512, generator=torch.Generator().manual_seed(seed)).bfloat16()}


async def test_only_float32_matrices_are_cast(new):
    torch.manual_seed(0)
    kept = {
        "mlp.gate.weight": torch.randn(4, 8),
        "up.weight_scale_inv": torch.rand(2, 2),
        "up.weight": torch.randn(8, 8).to(torch.float8_e4m3fn),
        "norm.weight": torch.tensor([-0.0, float("nan"), 1 / 3]),
        "step": torch.tensor(7),
    }
    master = torch.randn(8, 16).t()
    _, got = await sync(new(is_master=True), [new()], kept | {"gate_proj.weight": master})
    assert got == bits(kept | {"gate_proj.weight": master.bfloat16()})
    _, got = await sync(new(is_master=True, dtype=None), [new()], {"w": master})
    assert got == bits({"w": master})


async def test_a_new_worker_that_asks_early_does_not_settle_for_the_last_version(new):
    actor, old = new(is_master=True), new()
    await sync(actor, [old], served(0))
    _, *got = await sync(actor, [old, new()], served(1), head_start_s=1)
    assert got == [bits(served(1))] * 2


async def test_a_restarted_actor_sends_only_what_differs(new):
    actor, rollout = new(is_master=True), new()
    for seed in range(3):
        await sync(actor, [rollout], served(seed))
    actor.close()
    metrics, got = await sync(new(is_master=True), [rollout], served(2))
    assert got == bits(served(2))
    assert metrics["sparsesync/wire_bytes"] < metrics["sparsesync/dense_bytes"] / 100


async def test_a_loader_that_writes_to_its_input_does_no_lasting_harm(new):
    actor, rollout = new(is_master=True), new()

    async def scribble():
        async for _, tensor in rollout.receive_weights():
            tensor.neg_()

    meet(actor, [rollout])
    await asyncio.gather(actor.send_weights(served(0).items()), scribble())
    _, got = await sync(actor, [rollout], served(0))
    assert got == bits(served(0))


async def test_other_tensors_are_refused_by_name_and_the_next_sync_works(new):
    actor, rollout = new(is_master=True), new()
    bias = {"b": torch.ones(4)}
    await sync(actor, [rollout], served(0) | bias)
    meet(actor, [rollout])
    wrong = iter([("w", torch.ones(2, 2)), ("extra", torch.ones(1)), ("extra", torch.ones(1))])
    with pytest.raises(sparsesync.MismatchError) as caught:
        await actor.send_weights(wrong)
    for cause in ("w: (512, 512)", "extra: it is new", "extra: it came twice", "b: it is missing"):
        assert cause in str(caught.value)
    assert next(wrong, None) is None
    _, got = await sync(actor, [rollout], served(1) | bias)
    assert got == bits(served(1) | bias)


async def test_a_missing_worker_fails_the_sync_by_its_deadline(new):
    actor = new(is_master=True, timeout=0.5)
    meet(actor, [new()])
    with pytest.raises(sparsesync.SyncError, match="the quorum is 1, and 0 are connected"):
        await actor.send_weights(served(0).items())


async def test_rollout_workers_get_a_read_only_token_unless_there_is_one_already(new, monkeypatch):
    monkeypatch.delenv("SPARSESYNC_TOKEN", raising=False)
    actors, rollouts = meet(new(is_master=True), [new()])
    token = actors["round"][0].token
    assert rollouts["round"][0].token == sparsesync.read_only_token(token)
    assert token not in repr(actors)

    monkeypatch.setenv("SPARSESYNC_TOKEN", "a secret that Ray never carries")
    actor, rollout = new(is_master=True), new()
    assert [side["round"][0].token for side in meet(actor, [rollout])] == [None, None]
    assert (await sync(actor, [rollout], served(0)))[1] == bits(served(0))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dtyp": "bfloat16"}, "unknown options: dtyp"),
        ({"dtype": "int8"}, "dtype must be"),
        ({"keep": "*gate*"}, "list of patterns"),
        ({"port": 70000}, "port"),
        ({"timeout": -1}, "timeout"),
    ],
)
def test_bad_options_are_named(new, options, cause):
    with pytest.raises(sparsesync.UsageError, match=cause):
        new(**options)


def test_the_address_keeps_to_the_clusters_rules(new, monkeypatch):
    monkeypatch.setenv("SPARSESYNC_PORTS", "27400-27499")
    monkeypatch.setenv("SPARSESYNC_INTERFACE", "lo")
    addresses = [new(is_master=True, host=None).prepare().address for _ in range(2)]
    assert addresses == ["127.0.0.1:27499", "127.0.0.1:27498"]


async def test_calls_out_of_order_are_refused(new):
    with pytest.raises(sparsesync.UsageError, match="init_process_group must come before"):
        await new(is_master=True).send_weights(served(0).items())
    with pytest.raises(sparsesync.UsageError, match="is_master"):
        meet(new(), [new()])
