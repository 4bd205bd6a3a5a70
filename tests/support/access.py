"""Brokers that ask who you are, and ways of telling them."""

import uuid
from base64 import b64encode
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import headrace
from headrace_bench.harness.wire import WireConnection
from headrace_broker.access.acls import ALLOW, CLUSTER_NAME, LITERAL, Resource
from headrace_broker.access.scram import Mechanism
from tests.support.apis import Api, error_codes
from tests.support.commands import succeeds

ROOT = headrace.Credentials("root", "r00t: pässword")
GUARDED = {"auth": "sasl", "super_users": "root"}


def add_root(folder):
    succeeds("user", "add", "root", "--data-dir", folder / "data", input=f"{ROOT.password}\n")


def log_in(wire, user, password):
    assert wire.call(Api.SaslHandshake, 1, mechanism="PLAIN").error_code == 0
    return wire.call(Api.SaslAuthenticate, 2, auth_bytes=f"\0{user}\0{password}".encode())


@contextmanager
def logged_in(address, credentials):
    with WireConnection(address) as wire:
        assert log_in(wire, credentials.user, credentials.password).error_code == 0
        yield wire


def new_user(wire, name=None):
    name, password = name or f"user-{uuid.uuid4().hex[:8]}", f"secret-{uuid.uuid4().hex}"
    salted = Mechanism.SHA256.salted(password.encode(), b"salt", 4096)
    keys = {"mechanism": 1, "iterations": 4096, "salt": b"salt", "salted_password": salted}
    answer = wire.call(
        Api.AlterUserScramCredentials, 0, deletions=[], upsertions=[{"name": name, **keys}]
    )
    assert not any(error_codes(answer))
    return headrace.Credentials(name, password)


def acl(user, operation, resource, name, *, pattern=LITERAL, host="*", permission=ALLOW):
    return {
        "resource_type": resource,
        "resource_name": CLUSTER_NAME if resource == Resource.CLUSTER else name,
        "resource_pattern_type": pattern,
        "principal": f"User:{user}",
        "host": host,
        "operation": operation,
        "permission_type": permission,
    }


def grant(wire, *acls):
    assert not any(error_codes(wire.call(Api.CreateAcls, 3, creations=acls)))


def basic(user, password):
    return {"Authorization": f"Basic {b64encode(f'{user}:{password}'.encode()).decode()}"}


def ask(broker, method, path, body=None, headers=()):
    with closing(HTTPConnection("127.0.0.1", broker.http_port, timeout=30)) as connection:
        connection.request(method, path, body, dict(headers))
        response = connection.getresponse()
        return response.status, response.read()
