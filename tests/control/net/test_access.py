import asyncio
import logging
import ssl
import subprocess
import sys
import traceback
from dataclasses import replace

import pytest

from sparsesync.control.core import wire
from sparsesync.control.errors import AccessError, TransportError, UsageError
from sparsesync.control.net.access import TLS, Access, read_only_token
from sparsesync.control.net.channel import dial, listen
from sparsesync.control.net.handshake import (
    PROTOCOL,
    Challenge,
    Hello,
    Proof,
    Refused,
    Welcome,
    transcript,
)
from support.channels import (
    OPEN,
    Note,
    hang_up,
    make_tls,
    on_both_loops,
    pair,
    raw_client,
    raw_server,
    serving,
)

TOKEN = "correct-horse-battery"
PUBLISHER = Access.of(TOKEN)
READER = Access.of(read_only_token(TOKEN))
STRANGER = Access.of("another-token")
HELLO = Hello(bytes(32), True, 60.0, PROTOCOL)
CHALLENGE = Challenge(bytes(range(32)), True, 60.0, PROTOCOL)


@pytest.fixture
def tls(tmp_path):
    return make_tls(tmp_path)


def test_keys_and_proofs_are_stable_across_releases():
    assert read_only_token(TOKEN) == (
        "sparsesync-ro1-n_bsgAIUgwfu5IG8SOpk8O26PeWkDBMGVaBxv6C6"
        "iHzZwxtX5O1i6GFHfe26z4H4KtDrjA6Ul2lyRgBcIMQOslGRat3Z"
    )
    assert transcript(b"client", HELLO, CHALLENGE, b"").hex() == (
        "ffb8844d862db5feb0c5afc0742000520268dd617424a700f23d11ad1f09570f"
    )


def test_tokens(monkeypatch):
    assert PUBLISHER.may_publish and not READER.may_publish
    assert read_only_token(read_only_token(TOKEN)) == read_only_token(TOKEN)
    monkeypatch.setenv("SPARSESYNC_TOKEN", TOKEN + "\n")
    assert Access.of(None) == PUBLISHER
    assert Access.of("another-token") == STRANGER != PUBLISHER
    monkeypatch.setenv("SPARSESYNC_TOKEN", "")
    assert Access.of(None) == OPEN


def test_bad_tokens_are_refused_without_being_shown():
    good = read_only_token(TOKEN)
    mistyped = good[:40] + good[40:].swapcase()
    for bad in ("", " ", b"bytes", good[:-4], good[:-1], good[:30] + "é", mistyped):
        with pytest.raises(UsageError) as caught:
            Access.of(bad)
        assert good[15:25] not in str(caught.value)


def test_cryptography_is_imported_only_for_a_token():
    code = (
        "import sys; from sparsesync.control.net import access, channel;"
        "access.Access.of(None); assert 'cryptography' not in sys.modules"
    )
    subprocess.run(["env", "-u", "SPARSESYNC_TOKEN", sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("client", "may_publish"), [(PUBLISHER, True), (READER, False)])
@on_both_loops
async def test_each_side_learns_the_rights_of_the_other(client, may_publish):
    async with pair(PUBLISHER, client) as (far, near):
        assert (far.may_publish, near.may_publish) == (may_publish, True)


@pytest.mark.parametrize(
    ("server", "client", "cause"),
    [
        (PUBLISHER, STRANGER, "does not match"),
        (STRANGER, READER, "does not match"),
        (PUBLISHER, OPEN, "requires a token"),
        (OPEN, READER, "has no token"),
    ],
)
@on_both_loops
async def test_refusals_name_the_cause_and_no_secret(server, client, cause, caplog):
    caplog.set_level(logging.DEBUG, "sparsesync")
    caplog.clear()
    async with serving(server) as listener:
        for _ in range(3):
            with pytest.raises(AccessError, match=f"{listener.address}.*{cause}") as caught:
                await dial(listener.address, client, silence_s=60)
        assert listener.arrivals.empty()
    assert [record.levelname for record in caplog.records].count("WARNING") == 1
    shown = "".join([caplog.text, repr(client), repr(client.keys), repr(server)])
    shown += "".join(traceback.format_exception(caught.value))
    for secret in (TOKEN, read_only_token(TOKEN), repr(PUBLISHER.keys.reader)):
        assert secret not in shown


async def test_who_may_listen_where(monkeypatch):
    for address in ("0.0.0.0:0", "[::]:0", "0:0"):
        with pytest.raises(UsageError, match="insecure=True"):
            await listen(address, OPEN, None, silence_s=60)
    with pytest.raises(UsageError, match="read-only"):
        await listen("127.0.0.1:0", READER, None, silence_s=60)
    # Loopback stands in for an outside address, so that the test opens no port to the network.
    monkeypatch.setattr("sparsesync.control.net.channel.is_loopback", lambda host: False)
    with pytest.raises(UsageError, match="insecure=True"):
        await listen("127.0.0.1:0", OPEN, None, silence_s=60)
    for access in (PUBLISHER, replace(OPEN, insecure=True)):
        async with pair(access, access) as (far, _):
            assert far.may_publish


async def test_a_recorded_proof_works_only_once():
    async with serving(PUBLISHER) as listener:
        async with raw_client(listener.port) as raw:
            raw.send(HELLO)
            text = transcript(b"client", HELLO, await raw.receive(), b"")
            proof = Proof(PUBLISHER.keys.stamp(text), PUBLISHER.keys.sign(text))
            raw.send(proof)
            assert isinstance(await raw.receive(), Welcome)
        async with raw_client(listener.port) as raw:
            raw.send(HELLO)
            await raw.receive()
            raw.send(proof)
            assert isinstance(await raw.receive(), Refused)
        assert listener.arrivals.qsize() == 1


async def test_a_reader_cannot_claim_to_publish():
    async with serving(PUBLISHER) as listener, raw_client(listener.port) as raw:
        raw.send(HELLO)
        text = transcript(b"client", HELLO, await raw.receive(), b"")
        raw.send(Proof(READER.keys.stamp(text), STRANGER.keys.sign(text)))
        assert isinstance(await raw.receive(), Refused)
        assert listener.arrivals.empty()


async def test_the_proof_cannot_be_skipped():
    async with serving(PUBLISHER) as listener:
        for hello in (HELLO, replace(HELLO, has_token=False)):
            async with raw_client(listener.port) as raw:
                raw.send(hello)
                await raw.receive()
                raw.send(Note())
                await raw.expect_end()
        assert listener.arrivals.empty()


@pytest.mark.parametrize("answer", ["reflected", "replayed", "stamped", "absent"])
async def test_a_server_without_the_publishers_token_is_refused(answer):
    async def pose(raw):
        hello = await raw.receive()
        raw.send(CHALLENGE)
        proof = await raw.receive()
        assert TOKEN.encode() not in wire.encode(hello) + wire.encode(proof)
        signatures = {
            "reflected": proof.signature,
            "replayed": PUBLISHER.keys.sign(transcript(b"server", HELLO, CHALLENGE, b"")),
            "stamped": READER.keys.stamp(transcript(b"server", hello, CHALLENGE, b"")),
            "absent": None,
        }
        raw.send(Welcome(signatures[answer]))

    async with raw_server(pose) as address:
        with pytest.raises(AccessError, match="did not prove"):
            await dial(address, PUBLISHER, silence_s=60)


@on_both_loops
async def test_messages_over_tls(tls):
    client = replace(READER, tls=TLS(ca=tls.ca, server_name="publisher.test"))
    async with pair(replace(PUBLISHER, tls=tls), client) as (far, near):
        notes = [Note(size, b"x" * size) for size in (0, 9 << 20, 1, 20_000)] * 2
        for note in notes:
            far.send(note)
        far.close()
        assert [await near.receive() for _ in notes] == notes
        assert near.framed.encrypted


@on_both_loops
async def test_an_untrusted_or_misnamed_certificate_is_refused(tls, tmp_path):
    other = make_tls(tmp_path, "other.test")
    async with serving(replace(OPEN, tls=tls)) as listener:
        for wrong in (other, TLS(), replace(tls, server_name="other.test")):
            with pytest.raises(AccessError, match="TLS certificate"):
                await dial(listener.address, replace(OPEN, tls=wrong), silence_s=60)
        await hang_up(await dial(listener.address, replace(OPEN, tls=tls), silence_s=60))


@on_both_loops
async def test_tls_on_one_side_only_is_explained(tls):
    secured = replace(OPEN, tls=tls)
    for server, client in ((secured, OPEN), (OPEN, secured)):
        async with serving(server) as listener:
            with pytest.raises(TransportError, match="TLS"):
                await dial(listener.address, client, silence_s=60)
            assert listener.arrivals.empty()


async def test_a_proof_does_not_carry_over_to_another_tls_session(tls):
    server = replace(PUBLISHER, tls=tls)
    async with serving(server) as listener:

        async def relay(near):
            context = ssl.create_default_context(cafile=tls.ca)
            context.verify_flags = ssl.VERIFY_DEFAULT
            async with raw_client(listener.port, ssl=context) as far:
                for _ in range(2):
                    far.send(await near.receive())
                    near.send(await far.receive())

        async with raw_server(relay, ssl=server.server_context()) as address:
            with pytest.raises(AccessError, match="does not match"):
                await dial(address, server, silence_s=60)
        await asyncio.sleep(0)
        assert listener.arrivals.empty()


async def test_unusable_tls_settings(tls, tmp_path):
    missing = tmp_path / "missing.pem"
    for wrong in (TLS(ca=tls.ca), replace(tls, key=missing), replace(tls, key=tls.certificate)):
        with pytest.raises(UsageError, match="certificate"):
            await listen("127.0.0.1:0", replace(OPEN, tls=wrong), None, silence_s=60)
    async with serving() as listener:
        with pytest.raises(UsageError, match=r"missing\.pem"):
            await dial(listener.address, replace(OPEN, tls=TLS(ca=missing)), silence_s=60)
    with pytest.raises(UsageError, match="TLS"):
        Access.of(TOKEN, tls=True)
