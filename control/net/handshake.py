"""Mutual proof of a token, which itself never travels.

    client: Hello(nonce)    server: Challenge(nonce)    client: Proof    server: Welcome or Refused

Each proof covers both nonces (against replay), the prover's side (against reflection) and the TLS
session (against a relay between two sessions). The client proves first, so that a stranger who
merely connects learns nothing to test guesses against.
"""

from __future__ import annotations

import hashlib
import hmac
import math
import secrets
import struct
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from sparsesync.control.core.wire import message
from sparsesync.control.errors import AccessError, FormatError, printable
from sparsesync.control.net.access import TOKEN_VARIABLE, Keys
from sparsesync.control.net.frames import MIN_SILENCE_S

NONCE_BYTES = 32
#: What the messages mean. Links of protocol 1 did not say which description they were planned from.
PROTOCOL = 2

T = TypeVar("T")


@dataclass(frozen=True)
class _Opening:
    nonce: bytes
    has_token: bool
    silence_s: float
    #: Protocol 1 did not send this field.
    protocol: int = 1

    def __post_init__(self) -> None:
        if len(self.nonce) != NONCE_BYTES or not MIN_SILENCE_S <= self.silence_s < math.inf:
            raise FormatError("the nonce or the timeout is out of range")


@message(1)
class Hello(_Opening):
    pass


@message(2)
class Challenge(_Opening):
    pass


@message(3)
class Proof:
    stamp: bytes
    signature: bytes | None  # from a holder of the publisher's token


@message(4)
class Welcome:
    signature: bytes | None


@message(5)
class Refused:
    reason: str


class Peer(NamedTuple):
    may_publish: bool
    silence_s: float


class _Exchange(Protocol):
    def send(self, message: object) -> None: ...

    async def receive(self) -> object: ...


async def as_client(line: _Exchange, keys: Keys | None, binding: bytes, silence_s: float) -> Peer:
    hello = Hello(secrets.token_bytes(NONCE_BYTES), keys is not None, silence_s, PROTOCOL)
    line.send(hello)
    challenge = await _expect(line, Challenge)
    if challenge.protocol != PROTOCOL:
        raise FormatError(_other_protocol(client=PROTOCOL, server=challenge.protocol))
    if keys is None:
        if challenge.has_token:
            raise AccessError(f"it requires a token: pass token= or set {TOKEN_VARIABLE}")
        return Peer(True, challenge.silence_s)
    if not challenge.has_token:
        raise AccessError("it has no token, so it cannot prove that it is the publisher")
    text = transcript(b"client", hello, challenge, binding)
    line.send(Proof(keys.stamp(text), keys.sign(text)))
    welcome = await _expect(line, Welcome)
    if not keys.signed(transcript(b"server", hello, challenge, binding), welcome.signature):
        raise AccessError("it did not prove that it holds the publisher's token")
    return Peer(True, challenge.silence_s)


async def as_server(line: _Exchange, keys: Keys | None, binding: bytes, silence_s: float) -> Peer:
    hello = await _expect(line, Hello)
    if hello.protocol != PROTOCOL:
        reason = _other_protocol(client=hello.protocol, server=PROTOCOL)
        line.send(Refused(reason))
        raise FormatError(reason)
    challenge = Challenge(secrets.token_bytes(NONCE_BYTES), keys is not None, silence_s, PROTOCOL)
    line.send(challenge)
    if hello.has_token != challenge.has_token:
        raise AccessError("only one side has a token")
    if keys is None:
        return Peer(True, hello.silence_s)
    proof = await _expect(line, Proof)
    text = transcript(b"client", hello, challenge, binding)
    claims_more = proof.signature is not None
    if not hmac.compare_digest(proof.stamp, keys.stamp(text)) or (
        claims_more and not keys.signed(text, proof.signature)
    ):
        line.send(Refused("the token does not match"))
        raise AccessError("the token does not match")
    line.send(Welcome(keys.sign(transcript(b"server", hello, challenge, binding))))
    return Peer(claims_more, hello.silence_s)


def transcript(side: bytes, hello: Hello, challenge: Challenge, binding: bytes) -> bytes:
    """What `side` proves. Every part but the last has a fixed length."""
    timeouts = struct.pack("<dd", hello.silence_s, challenge.silence_s)
    parts = (b"sparsesync handshake 1", side, hello.nonce, challenge.nonce, timeouts, binding)
    return hashlib.sha256(b"".join(parts)).digest()


def _other_protocol(*, client: int, server: int) -> str:
    return (
        f"the connecting side speaks protocol {client}, and the listening side protocol {server}: "
        "install the same sparsesync on both"
    )


async def _expect(line: _Exchange, kind: type[T]) -> T:
    answer = await line.receive()
    if isinstance(answer, Refused):
        raise AccessError(f"it refused: {printable(answer.reason, 200)}")
    if not isinstance(answer, kind):
        raise FormatError(f"expected {kind.__name__}, got {type(answer).__name__}")
    return answer
