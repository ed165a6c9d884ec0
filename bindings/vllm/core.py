"""Stops generation, commits and resumes, all inside vLLM's engine core.

Over vLLM's own routes that takes several round trips, and a caller that dies between two of them
leaves the server paused. So the plug-in answers one `collective_rpc` method in the core itself,
which carries a request through to its end whatever becomes of the caller.

Generation runs exactly when its owner has not paused it, no request is being carried out, and the
weights are whole. The core's pause, resume, sleep and wake are wrapped to keep it so.

Data-parallel engines that share experts step in lock: each blocks the others' collectives while it
is in a call. They all get every request, pause by consensus, and decide together whether to go on.
They seek that consensus only every so many steps, so a pause is put off until just before one.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from sparsesync.bindings.inference.requests import (
    UNKNOWN,
    Action,
    Request,
    WorkerStatus,
    common,
    label,
    may_serve,
)
from sparsesync.bindings.vllm import BACKEND, SLEEP, WAKE
from sparsesync.control.errors import FormatError

logger = logging.getLogger("sparsesync")

Answer = list[dict[str, Any]]


def install() -> None:
    """Engines with another backend, and all other methods, pass straight through."""
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.engine.core_client import AsyncMPClient

    if hasattr(EngineCore, BACKEND):
        return
    setattr(EngineCore, BACKEND, None)
    call, sleep = EngineCore.collective_rpc, EngineCore.sleep
    call_first = AsyncMPClient.collective_rpc_async

    @functools.wraps(call)
    def collective_rpc(
        core: Any, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None
    ) -> Any:
        control = _control_of(core) if method == BACKEND else None
        return control.carry_out(*args) if control else call(core, method, timeout, args, kwargs)

    @functools.wraps(sleep)
    def watched_sleep(core: Any, *args: Any, **kwargs: Any) -> Any:
        _control_of(core)  # The workers must know of a sleep that comes before any request.
        return sleep(core, *args, **kwargs)

    @functools.wraps(call_first)
    async def call_all(
        client: Any, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None
    ) -> Any:
        """vLLM calls every data-parallel engine, but returns the answer of the first."""
        if method != BACKEND:
            return await call_first(client, method, timeout, args, kwargs)
        answers = await client.call_utility_all_async("collective_rpc", method, timeout, args, None)
        return [status for answer in answers for status in answer]

    EngineCore.collective_rpc, EngineCore.sleep = collective_rpc, watched_sleep
    AsyncMPClient.collective_rpc_async = call_all


def _control_of(core: Any) -> GenerationControl | None:
    config = core.vllm_config.weight_transfer_config
    if getattr(core, BACKEND) is None and config is not None and config.backend == BACKEND:
        setattr(core, BACKEND, GenerationControl(core))
    control: GenerationControl | None = getattr(core, BACKEND)
    return control


class GenerationControl:
    """Everything here runs on the core's one thread, between two steps."""

    def __init__(self, core: Any) -> None:
        self._core, executor = core, core.model_executor
        self._is_lockstep = hasattr(core, "dp_group")
        self._is_owner_pausing: bool = core.is_scheduler_paused()
        self._is_busy = False
        self._stopped_s = 0.0
        self._pause = _replace(core, "pause_scheduler", self._owner_pauses)
        self._resume = _replace(core, "resume_scheduler", self._owner_resumes)
        self._sleep = _replace(executor, "sleep", self._sleeps)
        self._wake = _replace(executor, "wake_up", self._wakes)
        self._replica = self._ask(Request())[0].replica
        self._put_off: Callable[[], None] | None = None
        if self._is_lockstep:
            self._take_inputs = _replace(core, "_process_input_queue", self._before_step)

    def carry_out(self, message: object) -> Answer | Future[Answer]:
        try:
            request = Request.from_json(message)
        except FormatError as error:
            return self._answer(self._ask(Request()), error=str(error))
        if request.replicas and self._replica not in request.replicas:
            request = Request(id=request.id)
        if self._is_busy and request.action != Action.STATUS:
            error_text = "an earlier request is still waiting for generation to stop"
            return self._answer(self._ask(Request(id=request.id)), error=error_text)
        if request.action == Action.COMMIT:
            return self._stop_for(request, request.in_flight, request.flush)
        if request.action == Action.CONNECT and self._is_lockstep:  # Its ranks must meet.
            return self._stop_for(request, "keep", flush=False)
        return self._answer(self._ask(request))

    def _stop_for(self, request: Request, mode: str, flush: bool) -> Answer | Future[Answer]:
        self._is_busy = True
        answer: Future[Answer] = Future()
        self._put_off = functools.partial(self._stop, request, mode, flush, answer)
        self._stop_if_due()
        return answer.result() if answer.done() else answer

    def _before_step(self) -> None:
        self._stop_if_due()
        self._take_inputs()

    def _stop_if_due(self) -> None:
        core = self._core
        is_stepping = self._is_lockstep and core.engines_running and core.step_counter
        if is_stepping and (core.step_counter + 1) % core.dp_sync_interval:
            return
        stop, self._put_off = self._put_off, None
        if stop:
            stop()

    def _stop(self, request: Request, mode: str, flush: bool, answer: Future[Answer]) -> None:
        core, started_s = self._core, time.monotonic()
        if core.is_scheduler_paused() and mode != "abort":
            # Neither thaw requests that are frozen, nor freeze those that are being drained.
            mode = "wait" if core.scheduler.has_unfinished_requests() else "keep"

        def finish(failure: BaseException | None) -> None:
            try:
                answer.set_result(self._finish(request, failure, started_s))
            except Exception as error:
                answer.set_exception(error)

        def stopped(pausing: Future[None]) -> None:
            finish(pausing.exception())
            # The core sleeps on its queue right after telling those who wait for it to be idle.
            from vllm.v1.engine import EngineCoreRequestType

            core.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))

        try:
            # The multimodal processor's cache does not depend on the weights.
            pausing = self._pause(mode, clear_cache=flush, reset_mm_cache=False)
        except Exception as error:
            return finish(error)
        if pausing is None:
            return finish(None)
        pausing.add_done_callback(stopped)

    def _finish(self, request: Request, failure: BaseException | None, started_s: float) -> Answer:
        request = dataclasses.replace(request, stopped_s=time.monotonic() - started_s)
        try:
            statuses = self._ask(Request(id=request.id) if failure else request)
        finally:
            self._is_busy = False
        self._go_on(not self._is_owner_pausing and may_serve(statuses))
        if request.action == Action.COMMIT:
            self._stopped_s = time.monotonic() - started_s
        if failure:
            return self._answer(statuses, error=f"the engine did not pause: {failure}")
        return self._answer(statuses)

    def _go_on(self, is_allowed: bool) -> None:
        if self._is_lockstep:
            from vllm.config import ParallelConfig

            # An "or" over the engines, which are all stopped. Resuming is a barrier.
            is_allowed = not ParallelConfig.has_unfinished_dp(self._core.dp_group, not is_allowed)
        if is_allowed:
            self._resume()

    def _ask(self, request: Request) -> list[WorkerStatus]:
        return self._call(BACKEND, json.dumps(request.to_json()))

    def _call(self, method: str, *args: object) -> list[WorkerStatus]:
        answers = self._core.model_executor.collective_rpc(method, None, args, None)
        statuses = [WorkerStatus.from_json(answer) for answer in answers]
        held = common([status.held for status in statuses]) if may_serve(statuses) else None
        if held or any(status.commit_s for status in statuses):
            self._core.set_weight_version(label(held) if held else UNKNOWN)
        return statuses

    def _answer(self, statuses: list[WorkerStatus], **fields: Any) -> Answer:
        fields |= {"busy": self._is_busy, "stopped_s": self._stopped_s}
        fields["paused"] = self._core.is_scheduler_paused()
        return [dataclasses.replace(status, **fields).to_json() for status in statuses]

    def _owner_pauses(self, *args: Any, **kwargs: Any) -> Any:
        pausing = self._pause(*args, **kwargs)
        self._is_owner_pausing = True
        return pausing

    def _owner_resumes(self) -> None:
        core, self._is_owner_pausing = self._core, False
        if self._is_busy:
            return
        if not (core.ignore_start_dp_wave if self._is_lockstep else core.is_scheduler_paused()):
            return self._resume()  # type: ignore[no-any-return]
        statuses = self._ask(Request())
        # With nobody connected, the owner has some other way of restoring the weights.
        is_allowed = may_serve(statuses) or not any(status.session for status in statuses)
        if not is_allowed:
            logger.warning("the weights are incomplete: generation resumes with the next commit")
        self._go_on(is_allowed)

    def _sleeps(self, level: int = 1) -> None:
        if "weights" not in self._core.model_executor.sleeping_tags:
            _check(self._call(SLEEP, level))
        self._sleep(level)

    def _wakes(self, tags: list[str] | None = None) -> None:
        was_asleep = "weights" in self._core.model_executor.sleeping_tags
        self._wake(tags)
        if was_asleep and "weights" not in self._core.model_executor.sleeping_tags:
            _check(self._call(WAKE))


def _replace(owner: Any, name: str, replacement: Callable[..., Any]) -> Any:
    """Returns the method that was there. vLLM reads the signatures of those that it is sent."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(functools.partial(replacement)))
    return original


def _check(statuses: list[WorkerStatus]) -> None:
    errors = {status.error for status in statuses if status.error}
    if errors:
        raise RuntimeError(f"{BACKEND}: {'; '.join(sorted(errors))}")
