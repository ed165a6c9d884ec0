"""`sparsesync follow`: its options. The work is in inference/following.py, and needs no torch."""

from __future__ import annotations

import contextlib
import json
import math
import os
import signal
import socket
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from sparsesync.bindings.cli import flags
from sparsesync.control.errors import UsageError, printable

if TYPE_CHECKING:
    from sparsesync.bindings.inference.server import Server


def follow(
    source: Annotated[
        str,
        Argument(help="host:port of a publisher or a relay (several, with commas), or a store."),
    ],
    vllm: Annotated[str | None, Option(help="The vLLM server, as http://host:port.")] = None,
    sglang: Annotated[str | None, Option(help="The SGLang server, in place of --vllm.")] = None,
    ready: Annotated[
        str | None, Option(help="host:port of a readiness check, for a router or Kubernetes.")
    ] = None,
    name: Annotated[str | None, Option(help="As the source sees it. Default: host:port.")] = None,
    pool: Annotated[str, Option(help="Its pool at the source.")] = "default",
    prefix_cache: Annotated[str, Option(help="At each commit: flush or keep.")] = "flush",
    in_flight: Annotated[str, Option(help="Running requests: keep, wait or abort.")] = "keep",
    frozen: Annotated[
        list[str] | None, Option(help="A pattern of parameters that the trainer does not send.")
    ] = None,
    check_checkpoint: Annotated[
        bool, Option(help="Check the placement against the files that the server started from.")
    ] = True,
    staging_size: Annotated[str | None, Option(help="For each worker, such as 2GB.")] = None,
    host_staging_size: Annotated[
        str | None, Option(help="Host memory for larger updates, so that they need no long pause.")
    ] = None,
    gpu_memory_size: Annotated[str | None, Option(help="All that a worker may take.")] = None,
    trail_size: Annotated[
        str | None, Option(help="Undos that a worker keeps, for a trainer that resumes earlier.")
    ] = None,
    share: Annotated[
        bool, Option("--share", help="Take weights from other engines that share, and serve them.")
    ] = False,
    transport: flags.TransportName = "auto",
    require: Annotated[str | None, Option(help="rdma or gpudirect.")] = None,
    token_file: flags.TokenFile = None,
    tls: flags.UseTls = False,
    tls_ca: flags.TlsCa = None,
    tls_server_name: flags.TlsServerName = None,
    peer_timeout: Annotated[
        float | None, Option(help="Seconds of silence after which the source is dropped.")
    ] = None,
    option: Annotated[
        list[str] | None, Option(help="Any other option of Subscriber, as NAME=JSON or NAME=text.")
    ] = None,
    header: Annotated[
        list[str] | None, Option(help="Sent to the server, as 'Name: value'.")
    ] = None,
    timeout: Annotated[float, Option(help="Seconds for one request to the server.")] = 600.0,
) -> None:
    """Keep an inference server on the newest version, until SIGTERM or Ctrl-C.

    Run it beside the server. Either of them, and the source, may start or restart at any time.
    """
    from sparsesync.bindings.inference.driver import connection
    from sparsesync.bindings.inference.following import ServerFollower, readiness_check
    from sparsesync.control.net.access import TOKEN_VARIABLE

    if not 0 < timeout < math.inf:
        raise UsageError(f"--timeout must be a positive number of seconds, not {timeout}")
    server = _server(vllm, sglang, dict(_pair("--header", text, ":") for text in header or ()))
    token = flags.read_token(token_file)
    options: dict[str, Any] = {
        "pool": pool,
        "staging_size": flags.size_of("--staging-size", staging_size),
        "host_staging_size": flags.size_of("--host-staging-size", host_staging_size),
        "gpu_memory_size": flags.size_of("--gpu-memory-size", gpu_memory_size),
        "trail_size": flags.size_of("--trail-size", trail_size),
        "share": share or None,
        "transport": transport,
        "require": require,
        "token": os.environ.get(TOKEN_VARIABLE) if token is None and server.is_local else token,
        "peer_timeout": peer_timeout,
    }
    if secured := flags.tls_of(ca=tls_ca, server_name=tls_server_name, wanted=tls):
        options["tls"] = secured
    for key, text in (_pair("--option", text, "=") for text in option or ()):
        options[key.replace("-", "_")] = _value(text)
    if name is None and server.is_local:  # Every host has its own 127.0.0.1.
        name = f"{socket.gethostname()}:{server.name.rpartition(':')[2]}"
    settings = connection(
        _source(source), prefix_cache, in_flight, frozen or (), check_checkpoint, options, name
    )
    follower = ServerFollower(server, settings, timeout, typer.echo)

    def stop(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # A second one does not wait for the server.
        follower.stop()

    with contextlib.ExitStack() as stack:
        if ready is not None:
            address = stack.enter_context(readiness_check(ready, follower.readiness))
            typer.echo(f"readiness at http://{address}/ready")
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, stop)
        follower.run()


def _server(vllm: str | None, sglang: str | None, headers: dict[str, str]) -> Server:
    from sparsesync.bindings.sglang.server import SglangServer
    from sparsesync.bindings.vllm.server import VllmServer

    if vllm is not None and sglang is None:
        return VllmServer(vllm, headers)
    if sglang is not None and vllm is None:
        server = SglangServer(sglang, headers)
        if not server.is_local:  # Its workers can say what they have staged in no other way.
            raise UsageError("--sglang needs a loopback URL: run the follower beside the server")
        return server
    raise UsageError("name one server, with either --vllm or --sglang")


def _source(text: str) -> str:
    """The server has another working directory."""
    is_folder = "://" not in text and ("/" in text or (":" not in text and os.path.isdir(text)))
    return os.path.abspath(os.path.expanduser(text)) if is_folder else text


def _pair(option: str, text: str, separator: str) -> tuple[str, str]:
    key, found, value = text.partition(separator)
    if not (found and key.strip() and text.isprintable()):
        raise UsageError(f"{option} needs NAME{separator}VALUE, not '{printable(key, 100)}'")
    return key.strip(), value.strip()


def _value(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return text
