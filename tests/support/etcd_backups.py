"""What an operator does to a test's etcd, with etcd's own tool: back it up, restore it, lose it."""

import os
import shutil
import subprocess
from contextlib import closing
from http.client import HTTPConnection

import pytest

_MEMBER_FLAGS = ("name", "data-dir", "initial-cluster", "initial-advertise-peer-urls")


def etcdctl(etcd, *arguments):
    if not shutil.which("etcdctl"):
        pytest.skip("etcdctl is not installed")
    command = ["etcdctl", f"--endpoints={etcd.url}", *map(str, arguments)]
    done = subprocess.run(
        command, env=os.environ | {"ETCDCTL_API": "3"}, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def back_up(etcd, path):
    etcdctl(etcd, "snapshot", "save", path)
    return path


def restore(etcd, backup):
    """Start etcd again from a backup or, with None, from nothing."""
    flags = dict(each.removeprefix("--").split("=", 1) for each in etcd.process.args[1:])
    etcd.kill()
    shutil.rmtree(flags["data-dir"])
    if backup:
        etcdctl(etcd, "snapshot", "restore", backup, *(f"--{f}={flags[f]}" for f in _MEMBER_FLAGS))
    etcd.restart()


def bump_revision(etcd, count):
    """Move etcd's revision on, as another program that shares it would."""
    with closing(HTTPConnection(etcd.address, timeout=30)) as connection:
        for _ in range(count):
            connection.request("POST", "/v3/kv/put", b'{"key": "b3RoZXI="}')
            assert b"revision" in connection.getresponse().read()
