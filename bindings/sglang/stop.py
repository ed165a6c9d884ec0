"""Pauses SGLang, has its workers carry out a request, and resumes, all inside the server.

Over SGLang's own routes that takes five calls, and a caller that dies between two of them leaves
the server paused. So a hook in the process that answers HTTP makes those calls itself, in a task
that runs to its end whatever becomes of the caller.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from sparsesync.bindings.inference.requests import Action, Request, WorkerStatus, common, label
from sparsesync.bindings.inference.server import EngineError
from sparsesync.bindings.sglang import HANDLER, STATUS_MARK


async def around_update(
    update: Callable[..., Awaitable[Any]], manager: Any, message: Any, *others: Any
) -> Any:
    """Takes the place of the manager's `plugin_weight_update`. Other handlers pass through."""
    if message.handler != HANDLER:
        return await update(manager, message, *others)
    from sglang.srt.managers.io_struct import PluginWeightUpdateReqOutput as Reply

    try:
        request = Request.from_json(message.payload.get("request"))
        expected = WorkerStatus.from_json(message.payload.get("expected"))
        stop = _PausedCommit(manager, update, message.flush_cache)
        status = await asyncio.shield(stop.carry_out(request, expected))
    except Exception as error:
        return Reply(success=False, message=str(error))
    return Reply(success=True, message=json.dumps(status.to_json()))


@dataclass(frozen=True)
class _PausedCommit:
    manager: Any
    update: Callable[..., Awaitable[Any]]
    flush: bool

    async def carry_out(self, request: Request, expected: WorkerStatus) -> WorkerStatus:
        """`expected` is the workers' status if the request succeeds."""
        from sglang.srt.managers import io_struct

        # Unpaused, a session would wait for every running request to finish. And a flush is
        # refused while requests hold their caches, so those are retracted.
        mode = "retract" if self.flush else "in_place"
        if request.action == Action.COMMIT and request.in_flight == "abort":
            mode = "abort"
        # A driver that takes over must not open a session within that of the one before it.
        async with vars(self.manager).setdefault(HANDLER, asyncio.Lock()):
            started_s = time.monotonic()
            await self.manager.pause_generation(io_struct.PauseGenerationReqInput(mode=mode))
            try:
                status = await self._in_session(request, expected, started_s)
                if status.whole:
                    # Emptying torch's cache would only lengthen the stop.
                    go_on = io_struct.ContinueGenerationReqInput(torch_empty_cache=False)
                    await self.manager.continue_generation(go_on)
            except Exception as error:
                return WorkerStatus(whole=False, paused=True, error=str(error) or repr(error))
        if request.action == Action.COMMIT:
            status = replace(status, stopped_s=time.monotonic() - started_s)
        return replace(status, paused=not status.whole)

    async def _in_session(
        self, request: Request, expected: WorkerStatus, started_s: float
    ) -> WorkerStatus:
        from sglang.srt.managers.io_struct import BeginWeightUpdateReqInput

        begin = BeginWeightUpdateReqInput(selector="target")
        has_begun, why = await self.manager.begin_weight_update(begin)
        if not has_begun and "already open" not in why:  # One that failed to end is still open.
            raise EngineError(f"the weight-update session did not begin: {why}")
        try:
            request = replace(request, stopped_s=time.monotonic() - started_s)
            status, is_as_expected = await self._call(request, expected)
            if status.whole and not is_as_expected:
                # SGLang neither flushes nor labels after a handler has raised.
                await self._call(Request(), status)
        except Exception:
            with contextlib.suppress(Exception):
                await self._end()
            raise
        await self._end()
        return status

    async def _end(self) -> None:
        from sglang.srt.managers.io_struct import EndWeightUpdateReqInput

        has_ended, why = await self.manager.end_weight_update(EndWeightUpdateReqInput())
        if not has_ended:
            raise EngineError(f"the weight-update session did not end: {why}")

    async def _call(self, request: Request, expected: WorkerStatus) -> tuple[WorkerStatus, bool]:
        """Also says whether it went as expected."""
        from sglang.srt.managers.io_struct import PluginWeightUpdateReqInput

        message = PluginWeightUpdateReqInput(
            handler=HANDLER,
            payload=request.to_json() | {"expected": expected.held},
            selector="target",
            flush_cache=self.flush,
            weight_version=expected.held,
        )
        started_s = time.monotonic()
        reply = await self.update(self.manager, message)
        if not reply.success:
            raised = _statuses(reply.message)
            if not raised:
                raise EngineError(reply.message)
            return _merged(raised, expected), False
        if request.action == Action.COMMIT:
            return replace(expected, commit_s=time.monotonic() - started_s), True
        return expected, True


def _statuses(text: str) -> list[WorkerStatus]:
    try:
        found = [json.JSONDecoder().raw_decode(part)[0] for part in text.split(STATUS_MARK)[1:]]
    except ValueError:
        return []
    return [WorkerStatus.from_json(fields) for fields in found]


def _merged(raised: list[WorkerStatus], expected: WorkerStatus) -> WorkerStatus:
    """Ranks that raised nothing are as was expected."""
    ranks = raised + [expected] * (raised[0].ranks - len(raised))
    return replace(
        raised[0],
        ranks=1,
        error="; ".join(sorted({rank.error for rank in raised} - {""})),
        trouble="; ".join(sorted({rank.trouble for rank in raised} - {""})),
        held=label(common([rank.held for rank in ranks])),
        staged=label(common([rank.staged for rank in raised])),
        whole=all(rank.whole for rank in raised) and len({rank.held for rank in ranks}) == 1,
        wants_turn=False,
    )
