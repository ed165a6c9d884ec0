"""The flags that several commands share, and how their values are read."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from sparsesync.control.core.quantities import parse_size
from sparsesync.control.errors import UsageError, printable

if TYPE_CHECKING:
    from sparsesync.control.net.access import TLS

# A file and not the token itself, which anyone could read in the list of processes.
TokenFile = Annotated[
    Path | None, Option(help="A file that holds the token. Default: $SPARSESYNC_TOKEN.")
]
TlsCertificate = Annotated[Path | None, Option(help="PEM file; to listen with TLS.")]
TlsKey = Annotated[Path | None, Option(help="PEM file of its key.")]
UseTls = Annotated[bool, Option("--tls", help="Connect with TLS.")]
TlsCa = Annotated[Path | None, Option(help="PEM file to trust; implies --tls.")]
TlsServerName = Annotated[
    str | None, Option(help="The name in the certificate, if not the host; implies --tls.")
]
Insecure = Annotated[bool, Option("--insecure", help="Listen beyond loopback with no token.")]
TransportName = Annotated[str, Option(help="auto, ucx, nixl or tcp.")]
PeerTimeout = Annotated[float, Option(help="Seconds of silence after which a peer is dropped.")]


def read_token(path: Path | None) -> str | None:
    try:
        return None if path is None else path.read_text(encoding="utf-8")
    except UnicodeDecodeError:
        raise UsageError(f"{printable(str(path))} does not hold a token: it is not text") from None


def tls_of(
    certificate: Path | None = None,
    key: Path | None = None,
    ca: Path | None = None,
    server_name: str | None = None,
    *,
    wanted: bool = False,
) -> TLS | None:
    """Any one of a command's TLS options turns it on."""
    from sparsesync.control.net.access import TLS

    given = certificate, key, ca, server_name
    return TLS(*given) if wanted or any(given) else None


def size_of(option: str, text: str | None) -> int | None:
    try:
        return None if text is None else parse_size(text)
    except UsageError as error:
        raise UsageError(f"{option} {error}") from None
