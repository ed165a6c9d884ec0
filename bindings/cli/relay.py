"""`sparsesync relay`: its options. The work is in bindings/api/relay.py."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from sparsesync.bindings.cli import flags
from sparsesync.control.errors import printable

if TYPE_CHECKING:
    from sparsesync.bindings.api.relay import Relay
    from sparsesync.engine.relay.upstream import Relayed


def relay(
    upstream: Annotated[
        str,
        Argument(help="host:port of a publisher or a relay (several, with commas), or a store."),
    ],
    listen: Annotated[str, Option(help="host:port; 0 picks a port.")] = "127.0.0.1:7401",
    name: Annotated[str | None, Option(help="As the upstream sees it.")] = None,
    pool: Annotated[str, Option(help="Its pool at the upstream.")] = "default",
    profile: Annotated[Path | None, Option(help="Settings for its subscribers' pools.")] = None,
    bucket_size: Annotated[str | None, Option(help="Such as 4MiB.")] = None,
    history_size: Annotated[str | None, Option(help="Such as 2GB.")] = None,
    trail_size: Annotated[
        str | None, Option(help="Undos to keep, for a trainer that resumes from an earlier step.")
    ] = None,
    transport: Annotated[str, Option(help="To subscribers: auto, ucx, nixl or tcp.")] = "auto",
    require: Annotated[str | None, Option(help="Refuse subscribers without rdma.")] = None,
    token_file: flags.TokenFile = None,
    tls_certificate: flags.TlsCertificate = None,
    tls_key: flags.TlsKey = None,
    insecure: flags.Insecure = False,
    upstream_transport: flags.TransportName = "auto",
    upstream_token_file: Annotated[
        Path | None, Option(help="The upstream's token, if it differs; read-only will do.")
    ] = None,
    upstream_tls: Annotated[bool, Option("--upstream-tls", help="Connect with TLS.")] = False,
    upstream_ca: Annotated[
        Path | None, Option(help="PEM file that the upstream's certificate is checked against.")
    ] = None,
    upstream_server_name: Annotated[
        str | None, Option(help="The name on that certificate, if it is not the host.")
    ] = None,
    peer_timeout: flags.PeerTimeout = 30.0,
) -> None:
    """Take each update once, and serve it to local subscribers.

    It keeps the weights in host memory, needs no model, and runs until SIGTERM or Ctrl-C.
    """
    options: dict[str, Any] = {
        "bucket_size": flags.size_of("--bucket-size", bucket_size),
        "history_size": flags.size_of("--history-size", history_size),
        "trail_size": flags.size_of("--trail-size", trail_size),
        "transport": transport,
        "require": require,
        "upstream_transport": upstream_transport,
    }
    import uvloop

    from sparsesync.bindings.api.relay import Relay

    node = Relay(
        upstream,
        name=name,
        pool=pool,
        profile=profile,
        token=flags.read_token(token_file),
        tls=flags.tls_of(tls_certificate, tls_key),
        insecure=insecure,
        upstream_token=flags.read_token(upstream_token_file),
        upstream_tls=flags.tls_of(
            ca=upstream_ca, server_name=upstream_server_name, wanted=upstream_tls
        ),
        peer_timeout=peer_timeout,
        **options,
    )
    uvloop.run(_run(node, listen))


def _say(relayed: Relayed) -> None:
    taken = "" if relayed.wire_bytes is None else f": {relayed.wire_bytes:,} bytes from upstream"
    typer.echo(printable(f"run {relayed.run}, version {relayed.version}{taken}"))


async def _run(node: Relay, listen: str) -> None:
    import asyncio
    import signal

    from sparsesync.control.tasks import Together

    ending = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, ending.set)
    try:
        typer.echo(f"listening on {await node.open(listen)}")
        async with Together() as tasks:
            running = tasks.create_task(node.run(_say))
            await ending.wait()
            running.cancel()
    finally:
        await node.close()
