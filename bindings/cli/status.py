"""`sparsesync status`: what a coordinator knows, whether it runs alone or inside a publisher."""

from __future__ import annotations

import json
import math
import sys
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sparsesync.bindings.cli import flags
from sparsesync.bindings.terminal.display import MAX_CELL_LENGTH, table
from sparsesync.control.errors import DeadlineError, TransportError, UsageError, printable

if TYPE_CHECKING:
    from sparsesync.control.core.overview import Overview
    from sparsesync.control.net.access import Access

REPORT_VERSION = 1

_HEADINGS = ("NAME", "POOL", "RANKS", "VERSION", "LAG", "READY", "TRANSPORT", "LAST ERROR")
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def status(
    address: Annotated[str, typer.Argument(help="host:port of a publisher or a coordinator.")],
    watch: Annotated[bool, typer.Option("--watch", help="Repeat until Ctrl-C.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON.")] = False,
    interval: Annotated[float, typer.Option(help="Seconds between repeats.")] = 1.0,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for an answer.")] = 10.0,
    token_file: flags.TokenFile = None,
    tls: flags.UseTls = False,
    tls_ca: flags.TlsCa = None,
    tls_server_name: flags.TlsServerName = None,
) -> None:
    """Show each subscriber's pool, version, lag, readiness, transport and last error.

    A read-only token is enough. With --watch, a coordinator that is out of reach is tried again.
    """
    import uvloop

    from sparsesync.control.net.access import Access

    if not (0 < interval < math.inf and 0 < timeout < math.inf):
        raise UsageError("--interval and --timeout must be finite and above 0")
    secured = flags.tls_of(ca=tls_ca, server_name=tls_server_name, wanted=tls)
    access = Access.of(flags.read_token(token_file), secured)
    while True:
        try:
            report = summarise(uvloop.run(inquire(address, access, timeout)))
            text = json.dumps(report) if as_json else _table(report)
        except (TransportError, DeadlineError) as error:
            if not watch:
                raise
            failure = {"version": REPORT_VERSION, "error": str(error)}
            text = json.dumps(failure) if as_json else printable(str(error))
        redraw = watch and not as_json and sys.stdout.isatty()
        typer.echo(_CLEAR_SCREEN + text if redraw else text)
        if not watch:
            return
        time.sleep(interval)


async def inquire(address: str, access: Access, timeout_s: float) -> Overview:
    import asyncio

    from sparsesync.control.core.messages import Refused
    from sparsesync.control.core.overview import Inquire, Overview
    from sparsesync.control.net.channel import dial

    try:
        async with asyncio.timeout(timeout_s):
            channel = await dial(address, access, silence_s=max(timeout_s, 1))
            try:
                channel.send(Inquire())
                answer = await channel.receive()
            except TransportError as error:
                hint = "is it a publisher that uses a separate coordinator?"
                raise TransportError(f"{error} ({hint})") from None
            finally:
                channel.close()
                await channel.wait_closed()
    except TimeoutError:
        raise DeadlineError(f"{address} did not answer in {timeout_s:g} s") from None
    if isinstance(answer, Refused):
        raise TransportError(f"{address} refused: {printable(answer.reason)}")
    if not isinstance(answer, Overview):
        raise TransportError(f"{address} answered with {type(answer).__name__}")
    return answer


def summarise(overview: Overview) -> dict[str, Any]:
    """Versions count in the current run: a subscriber still on an earlier run's has none."""
    newest, subscribers = _number(overview.announce.sealed), []
    for attendee in sorted(overview.subscribers, key=lambda one: one.standing.name):
        standing, state = attendee.standing, attendee.standing.status
        held = _number(state.committed)
        subscribers.append(
            {
                "name": standing.name,
                "pool": standing.pool,
                "ranks": attendee.attendance.ranks,
                "connected_ranks": attendee.attendance.present,
                "version": held,
                "staged": _number(state.staged),
                "lag": None if held is None else attendee.lag,
                "ready": held is not None,
                "transport": state.route or None,
                "last_error": state.reason or None,
            }
        )
    publisher = {
        "run": overview.announce.run,
        "version": newest,
        "ranks": overview.publisher.ranks,
        "connected_ranks": overview.publisher.present,
    }
    return {
        "version": REPORT_VERSION,
        "publisher": publisher if overview.announce.run else None,
        "subscribers": subscribers,
    }


def _number(version: int) -> int | None:
    return None if version < 0 else version


def _table(report: dict[str, Any]) -> str:
    heading = "no publisher yet"
    if run := report["publisher"]:
        heading = f"run {_cell(run['run'])}, version {_cell(run['version'])}, ranks {_ranks(run)}"
    if not report["subscribers"]:
        return f"{heading}\nno subscribers"
    rows = []
    for one in report["subscribers"]:
        cells = one["name"], one["pool"], _ranks(one), one["version"], one["lag"]
        ready = "yes" if one["ready"] else "no"
        rows.append(list(map(_cell, (*cells, ready, one["transport"], one["last_error"]))))
    return "\n".join([heading, *table(_HEADINGS, rows)])


def _ranks(group: dict[str, Any]) -> str:
    return f"{group['connected_ranks']}/{group['ranks']}"


def _cell(value: object) -> str:
    return "-" if value is None else printable(str(value), MAX_CELL_LENGTH)
