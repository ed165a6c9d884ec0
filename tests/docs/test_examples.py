"""Runs the text of every Python block in the manual. A test supplies the names that a block
presumes, and puts its addresses on loopback."""

import contextlib
import functools
import json
import re
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from docs.pages import arguments, block, blocks, free_address, on_loopback, run, values
from frameworks.conftest import python as python
from frameworks.test_trl import Generating
from torch import nn

import sparsesync
from sparsesync.bindings import layouts
from support import command, engines
from support.engine_servers import Sglang, Vllm, eventually
from support.ranks import WORLD, Ranks, from_rank_0, group_of, mesh_of
from support.syncing import TIMEOUT, assert_same, clone, make_weights, step, sync, zeros

CLAIMED = set()


def runs(page, *fragments):
    """Gives a test the `texts` of the page's blocks that contain these fragments."""
    CLAIMED.update((page, fragment) for fragment in fragments)
    return pytest.mark.parametrize("texts", [(page, fragments)], ids=[page], indirect=True)


@pytest.fixture
def texts(request):
    page, fragments = request.param
    return [block(page, fragment) for fragment in fragments]


@pytest.fixture
def names(tmp_path, monkeypatch):
    """A block's globals, in an empty folder. Publishers and subscribers among them get closed."""
    monkeypatch.chdir(tmp_path)
    yield (names := presumed())
    for kind in sparsesync.Subscriber, sparsesync.Publisher:
        for value in names.values():
            if isinstance(value, kind):
                value.close()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with contextlib.closing(Ranks(tmp_path_factory, preload=["torch.distributed.fsdp"])) as pool:
        yield pool


def presumed(**names):
    return {"sparsesync": sparsesync, "torch": torch, "dist": dist, **names}


def served(module):
    return {name: tensor.bfloat16() for name, tensor in module.state_dict().items()}


def assert_publishes(publisher, expected):
    with sparsesync.Subscriber(engine := zeros(expected), publisher.address) as subscriber:
        publisher.wait_for_subscribers(1, TIMEOUT)
        sync(publisher, subscriber)
    assert_same(engine, expected)


def test_every_python_block_is_run():
    claimed = {(page, block(page, fragment)) for page, fragment in CLAIMED}
    assert [found for found in blocks("python", "py", "pycon") if found not in claimed] == []


def test_a_block_that_listens_beyond_loopback_names_its_token():
    """It would be refused without one, which the tests' loopback addresses hide."""
    listening = [(page, text) for page, text in blocks("python") if '"0.0.0.0:' in text]
    assert [page for page, text in listening if not re.search("token=|_TOKEN", text)] == []


@runs("README.md", "sparsesync.Publisher(", "sparsesync.Subscriber(")
def test_the_two_sides_as_two_processes(texts, tmp_path):
    addresses = {7400: free_address()}
    with contextlib.ExitStack() as stack:
        processes = []
        for side, text in enumerate(texts):
            script = on_loopback(text, addresses) + f"torch.save(model.state_dict(), '{side}.pt')"
            process = subprocess.Popen(
                [sys.executable, "-c", script],
                cwd=tmp_path,
                env=command.environment(),
                stdout=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    master, engine = (torch.load(tmp_path / f"{side}.pt") for side in range(2))
    assert_same(engine, {name: tensor.bfloat16() for name, tensor in master.items()})
    first, *later = map(int, re.findall(r"'rollout-0': (\d+)", outputs[0]))
    assert len(later) == 2 and all(0 < sent < first / 10 for sent in later)
    assert re.findall(r"serving version (\d)", outputs[1]) == ["1", "2", "3"]


def train(text, model, address, log):
    """Runs the training loop of the first how-to for two steps."""
    names = presumed(model=model, batches=range(2), log=log)
    run(text, names | {"train_step": lambda batch: step(model, batch, 0.02)}, {7400: address})


@runs("training-loop.md", "Publisher(", "Subscriber(")
def test_a_training_loop_and_an_engines_loop(texts):
    trainer = {"weight": torch.randn(256, 256).bfloat16()}
    address, logged, ended = free_address(), [], threading.Event()
    names = presumed(model=zeros(trainer), generation_lock=threading.Lock())
    names["running"] = lambda: not ended.is_set()
    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(run, texts[1], names, {7400: address})
        try:
            train(texts[0], trainer, address, logged.append)
        finally:
            ended.set()
        serving.result(TIMEOUT)
    assert_same(names["model"], trainer)
    assert [metrics["sparsesync/version"] for metrics in logged] == [2, 3]
    assert all(0 < m["sparsesync/wire_bytes"] < m["sparsesync/dense_bytes"] / 10 for m in logged)


def test_a_followed_vllm_server(tmp_path, monkeypatch):
    page, source, ready = "serve-with-vllm.md", free_address(), free_address()
    (url,) = arguments(page, "curl", "/ready")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    versions = []

    def is_ready(version):
        with (
            contextlib.suppress(urllib.error.HTTPError),
            direct.open(url.replace("127.0.0.1:8001", ready), timeout=TIMEOUT) as reply,
        ):
            return json.load(reply)["version"].endswith(f":{version}")

    def log(metrics):
        versions.append(metrics["sparsesync/version"])
        eventually(lambda: is_ready(versions[-1]))

    Vllm.install(monkeypatch)
    model = engines.Decoder.checkpoint(1)
    server = Vllm(tmp_path / "server", engines.Decoder, engines.Decoder.checkpoint(0))
    places = {"trainer:7400": source, "http://127.0.0.1:8000": server.url, "0.0.0.0:8001": ready}
    with (
        contextlib.closing(server),
        command.started(*arguments(page, "sparsesync", "follow", places)),
    ):
        train(block("training-loop.md", "Publisher("), model, source, log)
        assert versions == [2, 3] and server.holds(model) and not server.paused


@runs("engines.md", "Placement(")
def test_placement(texts, names):
    class MyEngine(engines.Derived):
        def __init__(self, config):
            super().__init__()

        post_process = engines.Derived.post_load_weights

    loaded, trained = engines.Derived.checkpoint(0), engines.Derived.checkpoint(1)
    serving = engines.Derived.started(loaded)
    names.update(MyEngine=MyEngine, config=None, tp_group=None)
    names.update(serving_model=serving, read_tensor=loaded.get)
    with sparsesync.Publisher(trained) as publisher:
        run(texts[0], names, {7400: publisher.address})
        sync(publisher, names["subscriber"])
    assert engines.bits(serving) == engines.bits(engines.Derived.started(trained))


@runs("observability.md", "Collector(")
def test_prometheus(texts, names):
    from prometheus_client import REGISTRY

    names["publisher"] = sparsesync.Publisher(make_weights())
    names["publisher"].publish(7)
    address = free_address()
    with mock.patch.object(REGISTRY, "register", wraps=REGISTRY.register) as register:
        _, (server, _) = run(texts[0].replace("9400", address.partition(":")[2]), names)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"http://{address}/metrics", timeout=TIMEOUT) as reply:
            assert b"\nsparsesync_version 7.0\n" in reply.read()
    finally:
        server.shutdown()
        server.server_close()
        REGISTRY.unregister(*register.call_args.args)


@runs("relays.md", "relay.example.org", "relay-a")
def test_a_relay_and_failover_from_it(texts, names):
    trainer, relay = make_weights(), free_address()
    names["model"] = zeros(trainer)
    with sparsesync.Publisher(trainer) as publisher:
        with command.started("relay", publisher.address, "--listen", relay, "--name", "relay"):
            assert publisher.wait_for_subscribers(1, TIMEOUT) == ["relay"]
            run(texts[0], names, {7401: relay})
            with names["subscriber"] as subscriber:
                assert list(sync(publisher, subscriber).committed) == ["relay"]
            assert_same(names["model"], trainer)
        # Both relays are dead now.
        addresses = {"relay-a:7401": relay, 7401: free_address(), 7400: publisher.address}
        (names["subscriber"],) = run(texts[1], names, addresses)
        step(trainer, 1)
        publisher.publish()
        assert names["subscriber"].update(TIMEOUT) == 2
    assert_same(names["model"], trainer)


@runs("security.md", "read_only_token(", "sparsesync.TLS(")
def test_tokens_and_tls(texts, names):
    certify = block("security.md", "openssl req", ("sh", "bash"))
    subprocess.run(["bash", "-ec", certify], check=True, capture_output=True)
    trainer = make_weights()
    with two_models(names, trainer, engine := zeros(trainer)):
        run("".join(texts), names, {7400: free_address()})
    names["publisher"].wait_for_subscribers(1, TIMEOUT)
    report = sync(names["publisher"], names["subscriber"])
    assert_same(engine, trainer)
    assert [transport[:3] for transport in report.transports.values()] == ["tcp"]


@contextlib.contextmanager
def two_models(names, trainer, engine):
    """For a block that shows both sides, each of which calls its own weights `model`."""
    names["model"], real = trainer, sparsesync.Subscriber
    with mock.patch("sparsesync.Subscriber", lambda _, *a, **k: real(engine, *a, **k)):
        yield


@runs("stores.md", 'until="stored"')
def test_a_store(texts, names):
    names.update(model=nn.Linear(64, 64), engine=nn.Linear(64, 64, dtype=torch.bfloat16))
    run(texts[0], names)
    assert_same(names["engine"].state_dict(), served(names["model"]))


@runs("mixed-pool.md", "publisher.configure(")
def test_pools(texts, names):
    Path("tuning").mkdir()
    Path("tuning/profile.toml").write_text(block("mixed-pool.md", "staleness = 2", ("toml",)))
    trainer = make_weights()
    with two_models(names, trainer, engine := zeros(trainer)):
        run(texts[0], names, {7400: free_address()})
    publisher = names["publisher"]
    publisher.wait_for_subscribers(1, TIMEOUT)
    sync(publisher, names["subscriber"])
    assert_same(engine, trainer)
    ((name, status),) = publisher.status().items()
    assert (status.pool, status.transport[:3]) == ("far", "tcp")

    typed, _ = block("tuning.md", ">>> ").removeprefix(">>> ").splitlines()
    (tuning,) = run(typed.replace('"rollout-0"', repr(name)), names)
    assert re.match(r"(compact|plain): \w", tuning)


CLAIMED.add(("tuning.md", ">>> "))


@pytest.mark.parametrize("engine", [Vllm, Sglang])
def test_an_engines_client(engine, names, tmp_path, monkeypatch):
    text = block(f"{engine.__name__.lower()}.md", "Client(")
    engine.install(monkeypatch)
    model = engines.Decoder.checkpoint(1)
    names.update(model=model, batches=range(3), train_step=lambda batch: step(model, batch, 0.2))
    server = engine(tmp_path / "server", engines.Decoder, engines.Decoder.checkpoint(0))
    with contextlib.closing(server):
        run(text, names, {7400: free_address(), 8000: server.name, 30000: server.name})
        assert server.holds(model) and not server.paused


CLAIMED.update({("vllm.md", "Client("), ("sglang.md", "Client(")})


@runs("trainers.md", '{"w": w', "dtype = {")
def test_modules_mappings_and_dtypes(texts, names):
    names.update(model=nn.Linear(8, 8), w=torch.randn(4, 4), b=torch.randn(4))
    expected = served(names["model"]), {"w": names["w"], "b": names["b"]}
    publishers = values(texts[0], names, {7400: free_address()})
    for publisher, weights in zip(publishers, expected, strict=True):
        with publisher:
            assert_publishes(publisher, weights)

    run(texts[1], names)
    gate, up = torch.randn(2, 4, 4)
    with sparsesync.Publisher({"0.mlp.gate.weight": gate, "up": up}, dtype=names["dtype"]) as one:
        assert_publishes(one, {"0.mlp.gate.weight": gate, "up": up.bfloat16()})


def assert_group_publishes(rank, publisher, expected, group):
    if rank == 0:
        assert_publishes(publisher, expected)
    else:
        publisher.publish()
    dist.barrier(group)


def fsdp2(rank, text):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = nn.Sequential()
    model.layers = nn.Sequential(nn.Linear(8, 20), nn.Linear(20, 8))
    expected, addresses = clone(model.state_dict()), {7400: from_rank_0(free_address())}
    publish = sparsesync.Publisher.publish

    def publish_to_an_engine(publisher):  # The block closes its publisher straight afterwards.
        update = publish(publisher)
        if rank == 0:
            with sparsesync.Subscriber(engine := zeros(expected), publisher.address) as subscriber:
                subscriber.update(TIMEOUT)
            assert_same(engine, expected)
        dist.barrier()
        return update

    shard = functools.partial(fully_shard, mesh=mesh_of(0, (WORLD,)))
    names = presumed(model=model, fully_shard=shard)
    with mock.patch.object(sparsesync.Publisher, "publish", publish_to_an_engine):
        run(text, names, addresses)
    return model.layers[0].weight.to_local().shape[0]


def megatron(rank, text):
    group, addresses = group_of(0, 2), {7400: from_rank_0(free_address())}
    if rank >= 2:
        return
    torch.manual_seed(0)
    sizes = {"heads": 4, "kv_heads": 2, "head_size": 2, "ffn": 6, "vocabulary": 11}
    embed, q, k, v, o, gate, up = (torch.randn(n, 8).bfloat16() for n in (11, 8, 4, 4, 8, 6, 6))
    down = torch.randn(8, 6).bfloat16()
    stored = {
        "embedding.word_embeddings": torch.cat([embed, embed[:1]]).chunk(2)[rank],
        "decoder.0.self_attention.linear_qkv": torch.cat([x.chunk(2)[rank] for x in (q, k, v)]),
        "decoder.0.self_attention.linear_proj": o.chunk(2, 1)[rank],
        "decoder.0.mlp.linear_fc1": torch.cat([x.chunk(2)[rank] for x in (gate, up)]),
        "decoder.0.mlp.linear_fc2": down.chunk(2, 1)[rank],
    }
    expected = {"model.embed_tokens.weight": embed}
    for part, tensors in (
        ("self_attn", {"q": q, "k": k, "v": v, "o": o}),
        (
            "mlp",
            {"gate": gate, "up": up, "down": down},
        ),
    ):
        expected |= {f"model.0.{part}.{name}_proj.weight": x for name, x in tensors.items()}
    model = {f"{name}.weight": tensor.float() for name, tensor in stored.items()}
    run(text, names := presumed(model=model, r=rank, tp=2, group=group, **sizes), addresses)
    with names["publisher"] as publisher:
        assert_group_publishes(rank, publisher, expected, group)


def placed(rank, text):
    group = group_of(0, 2)
    if rank >= 2:
        return
    torch.manual_seed(0)
    k, experts = torch.randn(2, 8), torch.randn(4, 6, 8)
    names = vars(layouts) | {"k": k, "w": experts.chunk(2)[rank], "kv_heads": 1}
    (weights,) = run(text, names | {"r": rank, "tp": 2, "ep_rank": rank, "ep": 2})
    expected = {f"experts.{e}.down_proj.weight": w.t().contiguous() for e, w in enumerate(experts)}
    with sparsesync.Publisher(weights, group=group) as publisher:
        assert_group_publishes(rank, publisher, expected | {"k_proj.weight": k}, group)


@runs("trainers.md", "fully_shard(", "describe(", "place(k")
def test_sharded_trainers(texts, ranks):
    assert sum(ranks.run(fsdp2, texts[0])) == 20
    ranks.run(megatron, texts[1])
    ranks.run(placed, texts[2])


@runs("quantization.md", "from_config(", "class Int8")
def test_served_formats(texts, names):
    model = nn.ModuleDict({"q_proj": nn.Linear(128, 128)})
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    names.update(model=model, quantization_config=config, group=None)
    run(texts[0], names, {7400: free_address()})
    expected = served(model)
    weight = expected["q_proj.weight"].float()
    scale = expected["q_proj.weight_scale_inv"] = weight.abs().max().view(1, 1) / 448
    expected["q_proj.weight"] = (weight / scale).to(torch.float8_e4m3fn)
    assert_publishes(names["publisher"], expected)

    run(texts[1], names)
    weight = model.q_proj.weight.detach()
    scales = weight.abs().amax(1, keepdim=True) / 127
    expected = {"q_proj.weight": (weight / scales).round().char(), "q_proj.weight_scale": scales}
    with sparsesync.Publisher(names["weights"]) as publisher:
        assert_publishes(publisher, expected | {"q_proj.bias": model.q_proj.bias.detach()})


ON_RAY = """
import secrets, torch, sparsesync
from local_ray import local_ray, ray

with local_ray(cpus=3):
    exec({text!r})
    def weights(actor):
        return actor.model.weight.detach().bfloat16().view(torch.int16).tolist()
    held = ray.get([actor.__ray_call__.remote(weights) for actor in (trainer, *rollouts)])
    print("outcome:", versions, len(report.committed), held[0] == held[1] == held[2])
"""


@runs("ray.md", "@ray.remote")
def test_ray_actors(texts, python):
    text = texts[0].replace("= ...", "= torch.nn.Linear(8, 8)", 1)
    text = text.replace("= ...", "= torch.nn.Linear(8, 8, dtype=torch.bfloat16)", 1)
    assert "outcome: [1, 1] 2 True" in python("-c", ON_RAY.format(text=text))


@runs("trl.md", "use_vllm=True", "rollout_func=")
def test_trl(texts, python, tmp_path, monkeypatch):
    import tiny_task
    from transformers_rollout import sha256

    tiny_task.save_model(model := tmp_path / "model")
    Vllm.install(monkeypatch)
    with contextlib.closing(Generating(tmp_path / "server", model)) as server:
        addresses = {7400: free_address(), 8000: server.name}
        local = [on_loopback(text, addresses) for text in texts]
        output = python(Path(__file__).with_name("in_trl.py"), model, addresses[7400], *local)
        start, end, sampled = json.loads(output.rpartition("outcome: ")[2].splitlines()[0])
        assert start != end == sha256(server.llama)
    # At each of two steps, the trainer and both engines.
    assert [len(set(hashes)) for hashes in sampled] == [1, 1] and sampled[0] != sampled[1]
