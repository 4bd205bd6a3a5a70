"""Turning on the authentication of a real etcd, as its administrator would with etcdctl."""

import json
from base64 import b64encode
from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection

PASSWORDS = {"root": "etcd-root", "broker": "etcd: $(pässword)"}
LOGIN = {"etcd_user": "broker", "etcd_password": PASSWORDS["broker"]}


def call(etcd, path, token=None, *, check=True, tls=None, **request):
    connection = HTTPSConnection(etcd.address, context=tls) if tls else HTTPConnection(etcd.address)
    with closing(connection):
        headers = {"Authorization": token} if token else {}
        connection.request("POST", f"/v3/{path}", json.dumps(request), headers)
        answer = json.load(connection.getresponse())
    assert not (check and "error" in answer), answer
    return answer


def log_in(etcd, user):
    return call(etcd, "auth/authenticate", name=user, password=PASSWORDS[user])["token"]


def turn_auth_on(etcd, prefix="/headrace", tls=None):
    """`LOGIN`'s user may read and write the keys under the prefix, and do nothing else."""
    for name, password in PASSWORDS.items():
        call(etcd, "auth/user/add", tls=tls, name=name, password=password)
        call(etcd, "auth/role/add", tls=tls, name=name)
        call(etcd, "auth/user/grant", tls=tls, user=name, role=name)
    start, end = (b64encode(f"{prefix}{last}".encode()).decode() for last in "/0")
    right = {"permType": "READWRITE", "key": start, "range_end": end}
    call(etcd, "auth/role/grant", tls=tls, name="broker", perm=right)
    call(etcd, "auth/enable", tls=tls)
