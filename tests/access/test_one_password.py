"""No change to a user's SCRAM credentials leaves a way in with the password that it replaces."""

import secrets
from base64 import b64decode, b64encode
from contextlib import closing

import pytest

from headrace_bench.harness.wire import WireConnection
from headrace_broker.access.rules import store_users
from headrace_broker.access.scram import Mechanism, ScramCredential
from headrace_broker.app.data_folder import open_metadata
from headrace_broker.tiers.disk import LocalDisk
from headrace_broker.tiers.layout import FolderLayout
from tests.support.access import GUARDED, ROOT, add_root, ask, basic, log_in, logged_in
from tests.support.apis import Api, error_codes
from tests.support.commands import succeeds

OLD, NEW = "secret-old", "secret-new"
AS_IS = {"PLAIN", "HTTP"}
EVERY_WAY = AS_IS | {each.sasl_name for each in Mechanism}


def scram_accepts(wire, mechanism, user, password):
    wire.call(Api.SaslHandshake, 1, mechanism=mechanism.sasl_name)
    first = f"n={user},r=nonce".encode()
    challenge = wire.call(Api.SaslAuthenticate, 2, auth_bytes=b"n,," + first).auth_bytes
    nonce, salt, iterations = (part[2:] for part in challenge.split(b","))
    salted = mechanism.salted(password.encode(), b64decode(salt), int(iterations))
    key, final = mechanism.mac(salted, b"Client Key"), b"c=biws,r=" + nonce
    signature = mechanism.mac(mechanism.hash(key), b",".join([first, challenge, final]))
    proof = b64encode(bytes(a ^ b for a, b in zip(key, signature, strict=True)))
    return not wire.call(Api.SaslAuthenticate, 2, auth_bytes=final + b",p=" + proof).error_code


def ways_in(broker, user, password):
    accepts = {
        "HTTP": ask(broker, "GET", "/api/v1/topics", headers=basic(user, password))[0] == 200
    }
    with WireConnection(broker.address) as wire:
        accepts["PLAIN"] = not log_in(wire, user, password).error_code
    for mechanism in Mechanism:
        with WireConnection(broker.address) as wire:
            accepts[mechanism.sasl_name] = scram_accepts(wire, mechanism, user, password)
    return {way for way, is_open in accepts.items() if is_open}


def alter(wire, user, *, change=(), delete=()):
    """As Kafka's configs tool does it."""
    keys = {"name": user, "iterations": 4096, "salt": b"salt"}
    upsertions = [
        keys | {"mechanism": each, "salted_password": each.salted(NEW.encode(), b"salt", 4096)}
        for each in change
    ]
    deletions = [{"name": user, "mechanism": each} for each in delete]
    answer = wire.call(Api.AlterUserScramCredentials, 0, deletions=deletions, upsertions=upsertions)
    assert not any(error_codes(answer))


@pytest.fixture
def user(guarded):
    login = {"HEADRACE_USER": ROOT.user, "HEADRACE_PASSWORD": ROOT.password}
    name = f"user-{secrets.token_hex(4)}"
    succeeds("user", "add", name, "--broker", guarded.address, input=OLD, env=login)
    assert ways_in(guarded, name, OLD) == EVERY_WAY
    return name


@pytest.mark.parametrize("changed", [[Mechanism.SHA256], [Mechanism.SHA512], [*Mechanism]])
def test_a_changed_password_ends_by_every_mechanism_and_stays_so(guarded, root, user, changed):
    alter(root, user, change=changed)
    assert ways_in(guarded, user, OLD) == set()
    assert ways_in(guarded, user, NEW) == AS_IS | {each.sasl_name for each in changed}
    alter(root, user, delete=changed[:1])
    assert ways_in(guarded, user, OLD) == set()


def test_deleting_one_credential_ends_the_password_by_every_mechanism(guarded, root, user):
    alter(root, user, delete=[Mechanism.SHA512])
    assert ways_in(guarded, user, OLD) == set()


def test_a_replaced_password_that_an_earlier_release_kept_no_longer_works(start, tmp_path):
    def keys(mechanism, password, salt):
        return ScramCredential.of(
            mechanism, salt, 8192, mechanism.salted(password.encode(), salt, 8192)
        )

    by_headrace, by_kafka = bytes(range(24)), b"k" * 24
    stored = {
        "changed": [
            keys(Mechanism.SHA512, NEW, by_kafka),
            keys(Mechanism.SHA256, OLD, by_headrace),
        ],
        "both": [keys(each, OLD, by_kafka) for each in Mechanism],
    }
    add_root(tmp_path / "broker")
    with closing(open_metadata(LocalDisk(), FolderLayout(tmp_path / "broker/data"))) as metadata:
        store_users(metadata, stored)
    broker = start(**GUARDED)
    assert ways_in(broker, "changed", OLD) == set()
    assert ways_in(broker, "changed", NEW) == AS_IS | {"SCRAM-SHA-512"}
    assert ways_in(broker, "both", OLD) == EVERY_WAY
    with logged_in(broker.address, ROOT) as root:
        alter(root, "changed", delete=[Mechanism.SHA512])
        alter(root, "both", change=[Mechanism.SHA512])
    assert ways_in(broker, "changed", OLD) == ways_in(broker, "both", OLD) == set()
