"""Stand-ins for the routes of vLLM 0.35 and SGLang 1.0, around the real worker-side code.

They hold the small engines of `support.engines`. What they imitate was read from the releases'
source; tests/real_vllm has the tests against vLLM itself.
"""

import asyncio
import contextlib
import importlib
import json
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace as Bag
from urllib.parse import parse_qsl, urlsplit

import pytest
import torch
from safetensors.torch import save_file

from sparsesync.bindings.inference.requests import Request, WorkerStatus
from support import vllm_core
from support.engines import bits

TIMEOUT_S = 60
#: SGLang's loaders use no thread pool for a tensor that has this attribute.
STREAMED = "_sglang_runai_streamer_tensor"


def eventually(condition):
    end_s = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < end_s, "it never came to pass"
        time.sleep(0.005)


def install(monkeypatch, modules):
    for name, contents in modules.items():
        module = types.ModuleType(name)
        vars(module).update(contents)
        monkeypatch.setitem(sys.modules, name, module)


class StandIn:
    def __init__(self, folder, kind, checkpoint, **options):
        folder.mkdir()
        save_file(checkpoint, folder / "model.safetensors")
        self.kind, self.folder, self.options = kind, str(folder), options
        self._checkpoint = {name: tensor.clone() for name, tensor in checkpoint.items()}
        #: The routes that were called, and functions that take the place of some.
        self.calls, self.broken = [], {}
        self._http = None
        self.start(port=0)

    def start(self, port=None):
        """From its checkpoint, and by default on the port that it had."""
        self.model = self.loaded()
        self.models = [self.model]
        self.start_worker()
        self._port = self._port if port is None else port
        self._http = ThreadingHTTPServer(("127.0.0.1", self._port), self._handler())
        self._port = self._http.server_port
        self.name = f"127.0.0.1:{self._port}"
        self.url = f"http://{self.name}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def loaded(self):
        return self.kind.started(self._checkpoint, **self.options)

    def holds(self, checkpoint):
        expected = bits(self.kind.started(checkpoint, **self.options))
        return all(bits(model) == expected for model in self.models)

    def close(self):
        http, self._http = self._http, None
        if http:
            http.shutdown()
            http.server_close()
            self.stop_worker()

    def _handler(self):
        server = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                url = urlsplit(self.path)
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
                route = url.path.strip("/")
                server.calls.append(route)
                try:
                    answer = server.broken.get(route) or getattr(server, route)
                    status, reply = 200, answer(**body, **dict(parse_qsl(url.query)))
                except Exception as error:
                    status, reply = 400, {"message": str(error)}
                with contextlib.suppress(ConnectionError):  # The caller has been killed.
                    self.send_response(status)
                    self.end_headers()
                    self.wfile.write(json.dumps(reply).encode())

            do_GET = do_POST

            def log_message(self, *_):
                pass

        return Handler


class Vllm(StandIn):
    """Each of its `replicas` is a data-parallel engine core with one worker."""

    @classmethod
    def install(cls, monkeypatch, version="0.35.0"):
        def cold_start(config, serving, device, turns, weights):
            with turns.spread(weights, contextlib.nullcontext) as drawn:
                return config.kind.cold_start(drawn, **config.options)

        # The plug-in changes these classes.
        cls.Core = type("Core", (vllm_core.Core,), {})
        cls.Worker = type("Worker", (vllm_core.Worker,), {})
        cls.Frontend = type("Frontend", (vllm_core.Frontend,), {})
        factory = Bag(register_engine=lambda *_: None)
        install(
            monkeypatch,
            {
                "vllm": {"__version__": version},
                "vllm.config": {"ParallelConfig": Bag(has_unfinished_dp=lambda _, mine: mine)},
                "vllm.distributed": {"get_world_group": lambda: Bag(world_size=1)},
                "vllm.distributed.weight_transfer.base": {"WeightTransferEngine": vllm_core.Base},
                "vllm.distributed.weight_transfer.factory": {
                    "WeightTransferEngineFactory": factory
                },
                "vllm.v1.engine": {"EngineCoreRequestType": Bag(WAKEUP=None)},
                "vllm.v1.engine.core": {"EngineCore": cls.Core},
                "vllm.v1.engine.core_client": {"AsyncMPClient": cls.Frontend},
                "vllm.v1.worker.worker_base": {"WorkerBase": cls.Worker},
                "sparsesync.bindings.vllm.cold_start": {"cold_start": cold_start},
            },
        )
        importlib.import_module("sparsesync.bindings.vllm").register()
        monkeypatch.delitem(sys.modules, "sparsesync.bindings.vllm.backend", raising=False)
        return importlib.import_module("sparsesync.bindings.vllm.backend")

    def __init__(self, *arguments, replicas=1, preserved=(), lockstep=False, **options):
        self._replicas, self._preserved = replicas, preserved
        if lockstep:
            self.Core = type("Core", (vllm_core.Lockstep, self.Core), {})
        super().__init__(*arguments, **options)

    def start_worker(self):
        self.models += [self.loaded() for _ in range(self._replicas - 1)]
        self.cores = [self._core(index, model) for index, model in enumerate(self.models)]
        self.core, self._frontend = self.cores[0], self.Frontend(self.cores)

    def _core(self, index, model):
        config = Bag(
            parallel_config=Bag(data_parallel_size=1, data_parallel_index=index, enable_eplb=False),
            lora_config=None,
            cache_config=Bag(enable_extensible_kv_cache=True),
            weight_transfer_config=Bag(backend="sparsesync"),
            model_config=Bag(model=self.folder, revision=None),
            load_config=Bag(load_format="auto", download_dir=None),
            kind=self.kind,
            options=self.options,
        )
        config.model_config.sleep_preserve_parameter_names = self._preserved
        backend = sys.modules["sparsesync.bindings.vllm.backend"].Backend
        return self.Core(config, self.Worker(backend(None, config, torch.device("cpu"), model)))

    def stop_worker(self):
        for core in self.cores:
            core.shutdown()

    paused = property(lambda self: any(core.is_scheduler_paused() for core in self.cores))
    pauses = property(lambda self: len(self.core.flushes))
    version = property(lambda self: self.core.version)
    cached = property(
        lambda self: self.core.cached, lambda self, v: setattr(self.core, "cached", v)
    )

    def generate(self, work=None):
        """A request. By default it gives the label on its tokens, and the weights that made it."""
        return self.core.add(work or (lambda: (self.core.version, bits(self.model))))

    def everywhere(self, method, *arguments):
        return asyncio.run(self._frontend.call_utility_all_async(method, *arguments))

    def collective_rpc(self, method, args):
        return {"results": asyncio.run(self._frontend.collective_rpc_async(method, None, args))}


class _Manager:
    """SGLang's TokenizerManager, which passes calls on to the scheduler."""

    def __init__(self, server):
        self._server = server

    def __getattr__(self, name):
        async def call(message):
            method = self._server.broken.get(name) or getattr(self._server, name)
            try:
                await asyncio.to_thread(method, **vars(message))
            except Exception as error:
                return False, str(error)
            return True, ""

        return call

    async def plugin_weight_update(self, message, request=None):
        success, text = await self.run_handler(message)
        return Bag(success=success, message=text)


class Sglang(StandIn):
    class Loader:
        def __init__(self, load_config):
            pass

        def construct_model(self, *, model_config, device_config):
            return model_config.kind(**model_config.options)

        @staticmethod
        def load_weights_and_postprocess(model, weights, target_device):
            model.load_weights(weights)
            model.post_load_weights()

        @staticmethod
        def restore_weights_before_loading(model, target_device):
            pass

        postprocess_weights = restore_weights_before_loading

    @classmethod
    def install(cls, monkeypatch, version="1.0.1"):
        def register(target, hook, hook_type):
            if hook_type == "around":
                assert target.endswith(".TokenizerControlMixin.plugin_weight_update")
                cls.around_update = staticmethod(hook)
            else:
                assert target.endswith(".SRTPlatform.get_weight_update_handlers")
                cls.handlers = hook({}, Bag())

        kinds = "PauseGeneration", "ContinueGeneration", "BeginWeightUpdate", "EndWeightUpdate"
        messages = {f"{kind}ReqInput": Bag for kind in (*kinds, "PluginWeightUpdate")}

        install(
            monkeypatch,
            {
                "sglang": {"__version__": version},
                "sglang.srt.configs.device_config": {"DeviceConfig": str},
                "sglang.srt.managers.io_struct": messages | {"PluginWeightUpdateReqOutput": Bag},
                "sglang.srt.managers": {"io_struct": Bag(**messages)},
                "sglang.srt.model_loader.loader": {
                    "DefaultModelLoader": cls.Loader,
                    "post_load_weights": lambda model: model.post_load_weights(),
                },
                "sglang.srt.model_loader.utils": {
                    "set_default_torch_dtype": contextlib.nullcontext
                },
                "sglang.srt.model_loader.weight_utils": {"RUNAI_STREAMER_TENSOR_ATTR": STREAMED},
                "sglang.srt.plugins.hook_registry": {
                    "HookRegistry": Bag(register=register),
                    "HookType": Bag(AFTER="after", AROUND="around"),
                },
                "sglang.srt.runtime_context": {
                    "get_exec": lambda: Bag(moe=Bag(enable_eplb=False)),
                    "get_parallel": lambda: Bag(pp_size=1),
                },
            },
        )
        importlib.import_module("sparsesync.bindings.sglang").register()

    def start_worker(self):
        self.in_session = self.busy = self.paused = self.cached = False
        self.version, self.pauses, self._main = "default", 0, ThreadPoolExecutor(1)
        config = Bag(model_path=self.folder, revision=None, dtype=torch.bfloat16)
        config.kind, config.options = self.kind, self.options
        runner = Bag(model=self.model, model_config=config, device="cpu")
        runner.load_config = Bag(load_format="auto", download_dir=None)
        runner.weight_updater = Bag(weight_scope=contextlib.nullcontext)
        self.context = Bag(runners=[("target", runner)], tp_rank=0, tp_size=1, state={})
        self._manager, self._loop = _Manager(self), asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def stop_worker(self):
        for receiver in self.context.state.values():
            self._main.submit(receiver.close).result(120)
        self._main.shutdown()
        self._loop.call_soon_threadsafe(self._loop.stop)

    def model_info(self):
        return {"weight_version": self.version}

    def pause_generation(self, mode):
        self.paused, self.pauses = mode, self.pauses + 1

    def continue_generation(self, torch_empty_cache):
        self.paused = False

    def begin_weight_update(self, selector):
        assert not self.in_session, "a weight-update session is already open"
        self.in_session = True

    def end_weight_update(self):
        assert self.in_session
        self.in_session = False
        self.model.post_load_weights()

    def plugin_weight_update(self, **body):
        answer = self.around_update(_Manager.plugin_weight_update, self._manager, Bag(**body), None)
        reply = asyncio.run_coroutine_threadsafe(answer, self._loop).result(120)
        assert reply.success, reply.message
        return vars(reply)

    def run_handler(self, handler, payload, selector, flush_cache, weight_version=None):
        assert self.in_session and self.paused
        handling = self._main.submit(self.handlers[handler], context=self.context, payload=payload)
        assert handling.result(120) == []
        if flush_cache:
            assert self.paused != "in_place" and not self.busy, "the cache was not flushed"
            self.cached = False
        self.version = weight_version or self.version


both = pytest.mark.parametrize("engine", [Vllm, Sglang])


def status_of(server, message=None):
    message = message or Request().to_json()
    (status,) = server.collective_rpc("sparsesync", [message])["results"]
    return WorkerStatus.from_json(status)
