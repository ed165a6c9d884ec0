"""`sparsesync serve`: the coordinator alone. It carries no weights, and never imports torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from sparsesync.bindings.cli import flags

if TYPE_CHECKING:
    from sparsesync.control.net.access import Access


def serve(
    listen: Annotated[str, typer.Option(help="host:port; 0 picks a port.")] = "127.0.0.1:7400",
    token_file: flags.TokenFile = None,
    tls_certificate: flags.TlsCertificate = None,
    tls_key: flags.TlsKey = None,
    insecure: flags.Insecure = False,
    peer_timeout: flags.PeerTimeout = 30.0,
) -> None:
    """Run the coordinator alone, until SIGTERM or Ctrl-C.

    Give its address to publishers as coordinator=, and to subscribers as their address. It keeps
    nothing that they cannot tell it again, so it may be restarted at any time.
    """
    import uvloop

    from sparsesync.control.net.access import Access

    tls = flags.tls_of(tls_certificate, tls_key)
    uvloop.run(_serve(listen, Access.of(flags.read_token(token_file), tls, insecure), peer_timeout))


async def _serve(address: str, access: Access, silence_s: float) -> None:
    import asyncio
    import signal

    from sparsesync.control.net.hub import listen_alone

    ending = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, ending.set)
    listener = await listen_alone(address, access, silence_s)
    try:
        typer.echo(f"listening on {listener.address}")
        await ending.wait()
    finally:
        await listener.close()
