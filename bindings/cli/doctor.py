"""`sparsesync doctor`. The checks, which need torch, are imported only when it runs."""

from __future__ import annotations

import dataclasses
import functools
import json
import shlex
import textwrap
from typing import Annotated

import typer
from typer import Option

from sparsesync.bindings.cli import flags
from sparsesync.control.errors import UsageError, printable

REPORT_VERSION = 1


def doctor(
    listen: Annotated[
        str | None, Option(help="On the trainer's host: host:port to wait for the other at.")
    ] = None,
    connect: Annotated[
        str | None, Option(help="On the engine's host: the address that the other printed.")
    ] = None,
    device: Annotated[
        str | None, Option(help="Where the weights will be. Default: the first GPU, or cpu.")
    ] = None,
    bucket_size: Annotated[str | None, Option(help="Such as 64MiB. Default: a run's.")] = None,
    transport: flags.TransportName = "auto",
    require: Annotated[str | None, Option(help="rdma or gpudirect.")] = None,
    token_file: flags.TokenFile = None,
    tls_certificate: flags.TlsCertificate = None,
    tls_key: flags.TlsKey = None,
    tls: flags.UseTls = False,
    tls_ca: flags.TlsCa = None,
    tls_server_name: flags.TlsServerName = None,
    insecure: flags.Insecure = False,
    timeout: Annotated[float, Option(help="Seconds for the trial between two hosts.")] = 300.0,
    as_json: Annotated[bool, Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Check UCX, NIXL, RDMA, GPUs and kernels, and say how to mend what is wrong.

    With --listen on one host and --connect on another, it checks the link between them instead.
    Exits with status 1 if there is a problem. Hardware that is absent is only a note.
    """
    from sparsesync.bindings.cli.doctor_checks import Severity, examine
    from sparsesync.bindings.cli.doctor_link import examine_link
    from sparsesync.control.core.quantities import parse_size

    address = listen or connect
    if listen and connect:
        raise UsageError("use --listen on one host, and --connect on the other")
    secured = flags.tls_of(tls_certificate, tls_key, tls_ca, tls_server_name, wanted=tls)
    if not address and (device or bucket_size or require or secured or transport != "auto"):
        raise UsageError("those options are for a link between hosts: add --listen or --connect")
    report: dict[str, object] = {"version": REPORT_VERSION}
    if address:
        link = examine_link(
            address,
            listening=bool(listen),
            device=device,
            bucket_bytes=None if bucket_size is None else parse_size(bucket_size),
            transport=transport,
            require=require,
            token=flags.read_token(token_file),
            tls=secured,
            insecure=insecure,
            timeout_s=timeout,
            on_listening=functools.partial(_invite, with_tls=bool(secured)),
        )
        findings = list(link.findings)
        report["link"] = {k: v for k, v in vars(link).items() if k != "findings"}
    else:
        findings = examine()
    if as_json:
        report["findings"] = [dataclasses.asdict(finding) for finding in findings]
        typer.echo(json.dumps(report, indent=2))
    else:
        for finding in findings:
            _print(f"{finding.status:<8} {finding.check:<13} ", finding.detail)
            if finding.remedy:
                _print(" " * 23 + "-> ", finding.remedy)
    if any(finding.status is Severity.PROBLEM for finding in findings):
        raise typer.Exit(1)


def _invite(address: str, *, with_tls: bool) -> None:
    command = ["sparsesync", "doctor", *["--tls"] * with_tls, "--connect", address]
    typer.echo(f"on the other host, run: {shlex.join(command)}", err=True)


def _print(heading: str, text: str) -> None:
    wrapper = textwrap.TextWrapper(100, heading, " " * len(heading))
    wrapper.break_long_words = wrapper.break_on_hyphens = False  # Commands get copied.
    typer.echo(wrapper.fill(printable(text)))
