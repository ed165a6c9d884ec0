"""Stand-ins for the routes of vLLM 0.35 and SGLang 1.0, around the real worker-side code.

They hold the small engines of `support.engines`. What they imitate was read from the releases'
source; tests/real_vllm/prove.py is the test against vLLM itself.
"""

import contextlib
import importlib
import json
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace as Bag
from urllib.parse import parse_qsl, urlsplit

import torch
from safetensors.torch import save_file

from support.engines import bits


def install(monkeypatch, modules):
    for name, contents in modules.items():
        module = types.ModuleType(name)
        vars(module).update(contents)
        monkeypatch.setitem(sys.modules, name, module)


class StandIn:
    """A server with one worker, whose calls all run on that worker's main thread."""

    def __init__(self, folder, kind, checkpoint, **options):
        folder.mkdir()
        save_file(checkpoint, folder / "model.safetensors")
        self.kind, self.folder, self.options = kind, str(folder), options
        self.model = kind.started(checkpoint, **options)
        self.paused, self.cached = False, False
        #: The routes that were called, and functions that take the place of some.
        self.calls, self.broken = [], {}
        self._main = ThreadPoolExecutor(1)
        self.in_worker(self.start_worker)
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), self._handler())
        self.name = f"127.0.0.1:{self._http.server_port}"
        self.url = f"http://{self.name}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def holds(self, checkpoint):
        return bits(self.model) == bits(self.kind.started(checkpoint, **self.options))

    def in_worker(self, work, *args, **kwargs):
        return self._main.submit(work, *args, **kwargs).result(120)

    def stop_listening(self):
        self._http.shutdown()
        self._http.server_close()

    def close(self):
        self.stop_listening()
        self.in_worker(self.stop_worker)
        self._main.shutdown()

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
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

            do_GET = do_POST

            def log_message(self, *_):
                pass

        return Handler


class Vllm(StandIn):
    class Worker:
        pass

    class Base:
        def __init__(self, config, vllm_config, device, model):
            self.vllm_config, self.device, self.model = vllm_config, device, model
            self.model_config = vllm_config.model_config

    @classmethod
    def install(cls, monkeypatch, version="0.35.0"):
        def cold_start(config, serving, device, weights):
            return config.kind.cold_start(weights, **config.options)

        install(
            monkeypatch,
            {
                "vllm": {"__version__": version},
                "vllm.distributed": {"get_world_group": lambda: Bag(world_size=1)},
                "vllm.distributed.weight_transfer.base": {"WeightTransferEngine": cls.Base},
                "vllm.v1.worker.worker_base": {"WorkerBase": cls.Worker},
                "sparsesync.bindings.vllm.cold_start": {"cold_start": cold_start},
            },
        )
        monkeypatch.delitem(sys.modules, "sparsesync.bindings.vllm.backend", raising=False)
        return importlib.import_module("sparsesync.bindings.vllm.backend")

    def start_worker(self):
        config = Bag(
            parallel_config=Bag(data_parallel_size=1, enable_eplb=False),
            lora_config=None,
            model_config=Bag(model=self.folder, revision=None),
            load_config=Bag(load_format="auto", download_dir=None),
            kind=self.kind,
            options=self.options,
        )
        backend = sys.modules["sparsesync.bindings.vllm.backend"].Backend
        self.worker, self.updating, self.version = self.Worker(), False, None
        self.backend = backend(None, config, torch.device("cpu"), self.model)
        self.worker.weight_transfer_engine = self.backend

    def stop_worker(self):
        self.backend.shutdown()

    def collective_rpc(self, method, args):
        return {"results": [self.in_worker(getattr(self.worker, method), *args)]}

    def get_world_size(self):
        return {"world_size": 1}

    def is_paused(self):
        return {"is_paused": self.paused}

    def pause(self, mode, clear_cache):
        self.paused = True
        self.cached &= clear_cache == "false"

    def resume(self):
        self.paused = False

    def start_weight_update(self):
        assert not self.updating, "an update is already active"
        self.updating = True
        self.in_worker(self.backend.start_weight_update)

    def update_weights(self, update_info):
        assert self.updating and self.paused
        self.in_worker(self.backend.update_weights, update_info)

    def finish_weight_update(self, weight_version):
        assert self.updating
        self.updating, self.version = False, weight_version or self.version
        self.in_worker(self.backend.finish_weight_update)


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
            assert target.endswith(".SRTPlatform.get_weight_update_handlers")
            cls.handlers = hook({}, Bag())

        install(
            monkeypatch,
            {
                "sglang": {"__version__": version},
                "sglang.srt.configs.device_config": {"DeviceConfig": str},
                "sglang.srt.model_loader.loader": {
                    "DefaultModelLoader": cls.Loader,
                    "post_load_weights": lambda model: model.post_load_weights(),
                },
                "sglang.srt.model_loader.utils": {
                    "set_default_torch_dtype": contextlib.nullcontext
                },
                "sglang.srt.plugins.hook_registry": {
                    "HookRegistry": Bag(register=register),
                    "HookType": Bag(AFTER="after"),
                },
                "sglang.srt.runtime_context": {
                    "get_exec": lambda: Bag(moe=Bag(enable_eplb=False)),
                    "get_parallel": lambda: Bag(pp_size=1),
                },
            },
        )
        importlib.import_module("sparsesync.bindings.sglang").register()

    def start_worker(self):
        self.in_session, self.busy = False, False
        config = Bag(model_path=self.folder, revision=None, dtype=torch.bfloat16)
        config.kind, config.options = self.kind, self.options
        runner = Bag(model=self.model, model_config=config, device="cpu")
        runner.load_config = Bag(load_format="auto", download_dir=None)
        runner.weight_updater = Bag(weight_scope=contextlib.nullcontext)
        self.context = Bag(runners=[("target", runner)], tp_rank=0, tp_size=1, state={})

    def stop_worker(self):
        for receiver in self.context.state.values():
            receiver.close()

    def pause_generation(self, mode):
        self.paused = mode

    def continue_generation(self):
        self.paused = False

    def begin_weight_update(self, selector):
        assert not self.in_session, "a weight-update session is already open"
        self.in_session = True

    def end_weight_update(self):
        assert self.in_session
        self.in_session = False
        self.model.post_load_weights()

    def plugin_weight_update(self, handler, payload, selector, flush_cache, weight_version=None):
        assert self.in_session and self.paused
        assert self.in_worker(self.handlers[handler], context=self.context, payload=payload) == []
        if flush_cache:
            assert self.paused != "in_place" and not self.busy, "the cache was not flushed"
            self.cached = False
