"""The local socket, where a reader is given the broker's own memory."""

import fcntl
import mmap
import os
import socket
import stat
import uuid
from contextlib import closing

import msgspec
import numpy as np
import pytest

import headrace
from headrace.connection import feed
from headrace.stream.transports import LocalTransport
from headrace_bench.harness.process import free_ports
from headrace_broker.access.acls import DENY, Op, Resource
from tests.support.access import (
    GUARDED,
    ROOT,
    acl,
    add_root,
    ask,
    basic,
    grant,
    logged_in,
    new_user,
)
from tests.support.apis import commit
from tests.support.commands import eventually
from tests.support.tables import ids_of, numbered

MARK = 0x5EC2E75EC2E7


def publish(broker, topic, table):
    with headrace.Producer(broker.address, credentials=ROOT) as producer:
        producer.send_table(topic, table)
    topic_id = headrace.Admin(broker.address, credentials=ROOT).describe_topic(topic).id
    return feed.ReadRequest(uuid.UUID(topic_id), [feed.BlockRange(0, 0, 1)], feed.Query())


def reader_of(root, topic):
    user = new_user(root)
    grant(root, acl(user.user, Op.READ, Resource.TOPIC, topic))
    return user


def door_for(broker, user, topic):
    body = msgspec.msgpack.encode(feed.OpenRequest(uuid.uuid4(), topic))
    _, answer = ask(broker, "POST", "/api/v1/feed/open", body, basic(user.user, user.password))
    return msgspec.msgpack.decode(answer, type=feed.OpenResponse).local


def test_a_reader_maps_only_what_it_may_read(guarded, root, topic):
    mine, theirs = (publish(guarded, name, numbered(9)) for name in (topic, f"{topic}-theirs"))
    user = reader_of(root, topic)
    with closing(LocalTransport(door_for(guarded, user, topic))) as local:
        assert local.read(mine).blocks[0].leased
        with pytest.raises(headrace.AccessDenied, match=r"no right to read on topic '\(hidden"):
            local.read(theirs)
        grant(root, acl(user.user, Op.READ, Resource.TOPIC, topic, permission=DENY))
        with pytest.raises(headrace.AccessDenied):
            local.read(mine)


def test_a_ticket_cannot_be_made_up_or_outlive_its_password(guarded, root, topic):
    read, user = publish(guarded, topic, numbered(9)), reader_of(root, topic)
    endpoint = door_for(guarded, user, topic)
    as_root = endpoint.ticket[:32] + msgspec.msgpack.encode(("root", "127.0.0.1", True))
    for ticket in (b"", bytes(64), as_root, endpoint.ticket):
        if ticket == endpoint.ticket:
            new_user(root, user.user)
        with pytest.raises(headrace.BrokerUnavailable):
            LocalTransport(feed.LocalSocket(endpoint.socket, ticket)).read(read)


def test_a_file_that_was_handed_out_never_shows_what_its_reader_may_not_see(guarded, root, topic):
    secrets = {"x": np.full(2_000_000, MARK)}  # Twice the pool, so every block has held some.
    publish(guarded, f"{topic}-theirs", secrets)
    read, user = publish(guarded, topic, numbered(9)), reader_of(root, topic)
    with closing(LocalTransport(door_for(guarded, user, topic))) as local:
        local._socket.sendall(feed.framed(read))
        _, [fd], _, _ = socket.recv_fds(local._socket, 4096, 1)
    try:
        fcntl.flock(fd, fcntl.LOCK_UN)  # It gives up the lease, and goes on looking.
        with pytest.raises(PermissionError):
            mmap.mmap(fd, 0)
        grant(root, acl(user.user, Op.READ, Resource.TOPIC, topic, permission=DENY))
        for name in (f"{topic}-theirs", topic, topic):
            publish(guarded, name, secrets if name != topic else numbered(10**6, MARK))
            assert MARK.to_bytes(8, "little")[2:] not in os.pread(fd, 1 << 24, 0)
    finally:
        os.close(fd)


@pytest.mark.parametrize("message", [b"\x81\xa1x" + b"\x91" * 2000 + b"\0", b"\x81\xa1\xff\0", b""])
def test_nonsense_closes_that_connection_alone(guarded, root, topic, message):
    read, user = publish(guarded, topic, numbered(9)), reader_of(root, topic)
    endpoint = door_for(guarded, user, topic)
    for greeting in (b"", feed.framed(endpoint)):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(endpoint.socket)
            size = len(message).to_bytes(8, "little")
            connection.sendall(greeting + size + message + feed.padding(len(message)))
            assert connection.recv(1) == b""
    with closing(LocalTransport(endpoint)) as local:
        assert local.read(read).blocks


def test_a_stream_logs_in_again_after_a_restart(start, tmp_path):
    add_root(tmp_path / "broker")
    settings = GUARDED | {"port": free_ports(1)[0], "local_socket": tmp_path / "feed.sock"}
    broker = start(**settings)
    publish(broker, "t", numbered(4))
    with headrace.Stream(broker.address, "t", batch_size=4, credentials=ROOT) as stream:
        broker.kill()
        start(**settings)
        assert (stream.transport, ids_of(stream)) == ("local", [[0, 1, 2, 3]])


def test_files_are_private_whatever_the_umask(start, tmp_path, hot_dir):
    umask = os.umask(0)
    try:
        add_root(tmp_path / "broker")
        broker = start(**GUARDED, segment_size="1KiB", retention_check_interval="50ms")
    finally:
        os.umask(umask)
    publish(broker, "t", numbered(500_000))
    with logged_in(broker.address, ROOT) as wire:
        commit(wire, "g", "t", 1)
    eventually(lambda: list(broker.data_dir.rglob("*.index")))
    broker.kill()
    paths = [broker.data_dir, *broker.data_dir.rglob("*"), *hot_dir.rglob("*")]
    assert {".log", ".slab", ".journal", ".db"} < {path.suffix for path in paths}
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in paths if not path.is_socket()}
    assert not {path: oct(mode) for path, mode in modes.items() if mode & 0o077}
