"""Clients that stall neither stop the others nor grow the broker past `max_buffered`."""

import asyncio
import os
import resource
import signal
import socket
import subprocess
import sys
import uuid
from contextlib import ExitStack, suppress
from functools import partial

import msgspec
import pytest
import uvloop

import headrace
from headrace.connection import feed
from headrace.embedding.serving import serve_command
from headrace_bench.harness.process import ServerProcess, free_ports
from headrace_bench.harness.wire import (
    FETCH,
    METADATA,
    PRODUCE,
    WireConnection,
    encode_request,
    produce_fields,
)
from headrace_broker.net.connection_quotas import ConnectionQuotas, ConnectionState, attach
from headrace_broker.settings import Settings
from tests.support.access import GUARDED, ROOT, add_root, ask, basic, logged_in, new_user
from tests.support.commands import eventually
from tests.support.records import batch_of, fetch, fetch_fields, produce
from tests.support.tables import numbered, publish, read_table
from tests.support.usage import descriptors, private_mib

MIB = 1 << 20


@pytest.fixture
def connect():
    """Open a connection that takes little, and keep it until the test ends."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65_536), hard))
    with ExitStack() as stack:

        def connect(port):
            connection = stack.enter_context(socket.socket())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.settimeout(30)
            connection.connect(("127.0.0.1", port))
            return connection

        yield connect


def others_are_served(broker):
    topic, table = uuid.uuid4().hex, numbered(1_000_000)
    publish(broker, topic, table)
    assert read_table(broker, topic, transport="network").equals(table)
    with WireConnection(broker.address) as wire:
        assert fetch(wire, topic, 0).records
    assert "Traceback" not in broker.log


def post(path, body, size_bytes):
    head = (
        f"POST /api/v1/{path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size_bytes}\r\n\r\n"
    )
    return head.encode() + body


def unread_fetches(broker):
    return broker.port, encode_request(FETCH, 12, **fetch_fields("t", {0: 0}, limit=8 * MIB)) * 50


def unread_feed(broker):
    topic_id = uuid.UUID(headrace.Admin(broker.address).describe_topic("t").id)
    ranges = [feed.BlockRange(0, offset, offset + 1) for offset in range(9)]
    body = msgspec.msgpack.encode(feed.ReadRequest(topic_id, ranges, feed.Query()))
    return broker.http_port, post("feed/read", body, len(body)) * 50


def half_a_frame(broker):
    return broker.port, (8 * MIB).to_bytes(4) + bytes(4 * MIB)


def half_a_body(broker):
    return broker.http_port, post("feed/read", bytes(4 * MIB), 8 * MIB)


@pytest.mark.parametrize("stall", [unread_fetches, unread_feed, half_a_frame, half_a_body])
def test_200_stalled_clients_hold_no_more_than_the_limit(start, connect, stall, tally):
    broker = start(max_buffered="32MiB")
    publish(broker, "t", numbered(1_000_000))
    others_are_served(broker)
    before_mib, (port, data) = private_mib(broker), stall(broker)
    for _ in range(200):
        with suppress(ConnectionError):
            connect(port).sendall(data)
    others_are_served(broker)
    grown_mib = private_mib(broker) - before_mib
    assert grown_mib < 3 * 32
    tally(**{f"MiB for {stall.__name__}": round(grown_mib)})


def test_2000_idle_connections_cost_little_and_leave_nothing(start, connect, tally):
    broker = start()
    others_are_served(broker)
    before_mib, before_files = private_mib(broker), descriptors(broker)
    idle = [connect(broker.port) for _ in range(2000)]
    for connection in idle:
        connection.sendall(encode_request(METADATA, 1, topics=[]))
        assert connection.recv(1000)
    grown_mib = private_mib(broker) - before_mib
    assert grown_mib < 16
    others_are_served(broker)
    for connection in idle:
        connection.close()
    eventually(lambda: descriptors(broker) < before_files + 20)
    tally(MiB=round(grown_mib))


def test_a_stopped_trainer_keeps_its_leases_and_nothing_else(start):
    broker = start(retention_check_interval="20ms")
    publish(broker, "t", numbered(400_000))
    program = """if True:
        import headrace, os, signal, sys
        batches = iter(headrace.Stream(sys.argv[1], "t", batch_size=1000, transport="local"))
        held = [next(batches) for _ in range(200)]
        os.kill(os.getpid(), signal.SIGSTOP)
        assert sum(int(batch["id"].sum()) for batch in [*held, *batches]) == sum(range(400_000))
    """
    with subprocess.Popen([sys.executable, "-c", program, broker.address]) as trainer:
        try:
            os.waitid(os.P_PID, trainer.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            for _ in range(3):
                others_are_served(broker)
                assert 0 < broker.report()["hot_tier"]["leased_bytes"] <= 4 * MIB
        finally:
            trainer.send_signal(signal.SIGCONT)
    assert trainer.returncode == 0


def test_max_connections_counts_every_door_but_leaves_room_for_probes(start, connect):
    broker = start(max_connections=10)
    held = [connect(broker.port) for _ in range(10)]
    for connection in held:
        connection.sendall(encode_request(METADATA, 1, topics=[]))
        assert connection.recv(1000)
    assert connect(broker.port).recv(1) == b""
    assert "max_connections" in broker.log
    status, answer = ask(broker, "GET", "/api/v1/topics")
    assert (status, b"max_connections" in answer) == (503, True)
    assert [ask(broker, "GET", path)[0] for path in ("/live", "/ready", "/metrics")] == [200] * 3
    held[0].close()
    eventually(lambda: ask(broker, "GET", "/api/v1/topics")[0] == 200)


def test_one_users_clients_lock_out_neither_probes_nor_super_users(start, connect, tmp_path):
    add_root(tmp_path / "broker")
    broker = start(max_connections=10, **GUARDED)

    def take_all(credentials):
        taken = []
        with suppress(ConnectionError):
            while True:
                taken.append(stack.enter_context(logged_in(broker.address, credentials)))
        return taken

    with ExitStack() as stack:
        user = new_user(stack.enter_context(logged_in(broker.address, ROOT)))
        assert len(held := take_all(user)) == 9
        for port in (broker.port, broker.http_port) * 100:  # Its other clients keep trying.
            connect(port)
        assert ask(broker, "GET", "/ready")[0] == 200
        topics = partial(ask, broker, "GET", "/api/v1/topics")
        assert topics(headers=basic(user.user, user.password))[0] == 503
        assert topics(headers=basic(ROOT.user, ROOT.password))[0] == 200
        with pytest.raises(headrace.BrokerUnavailable, match="max_connections"):
            headrace.Admin(broker.address, credentials=user).list_topics()
        headrace.Admin(broker.address, credentials=ROOT).create_topic("t")
        assert 0 < len(take_all(ROOT)) <= 64
        assert ask(broker, "GET", "/live")[0] == 200
        assert all(wire.call(METADATA, 1, topics=[]).brokers for wire in held)
    assert "Traceback" not in broker.log


def test_it_is_live_but_not_ready_while_it_waits_for_its_cluster(tmp_path, hot_dir):
    with socket.create_server(("127.0.0.1", 0)) as silent_etcd:
        [http_port] = free_ports(1)
        settings = {"data_dir": tmp_path / "data", "hot_dir": hot_dir, "http_port": http_port}
        settings["etcd"] = f"http://127.0.0.1:{silent_etcd.getsockname()[1]}"
        broker = ServerProcess(serve_command(settings), tmp_path / "log")
        broker.http_port = http_port
        try:
            silent_etcd.settimeout(60)
            with silent_etcd.accept()[0]:
                assert ask(broker, "GET", "/live") == (200, b'{"live": true}')
                assert ask(broker, "GET", "/ready")[0] == 503
        finally:
            broker.kill()


def test_strangers_cannot_lock_users_out_or_send_much(start, connect, tmp_path):
    add_root(tmp_path / "broker")
    broker = start(max_connections=10, **GUARDED)
    with logged_in(broker.address, ROOT) as early:
        strangers = [connect(broker.port) for _ in range(200)]
        with logged_in(broker.address, ROOT) as late:
            early.create_topic("t", 1)
            assert produce(late, "t", batch_of(b"a")).error_code == 0
        strangers[-1].sendall(MIB.to_bytes(4))
        assert strangers[-1].recv(1) == b""
        assert "before a login" in broker.log


def test_guesses_that_hang_up_leave_nothing_waiting(start, tmp_path):
    add_root(tmp_path / "broker")
    broker = start(**GUARDED)
    before_mib, padding = private_mib(broker), "".join(f"X{n}: {'x' * 8000}\r\n" for n in range(8))
    for number in range(1000):
        with socket.create_connection(("127.0.0.1", broker.http_port)) as connection:
            login = basic(f"user{number}", "wrong")["Authorization"]
            head = f"GET /api/v1/topics HTTP/1.1\r\nHost: localhost\r\nAuthorization: {login}\r\n"
            connection.sendall(f"{head}{padding}\r\n".encode())
        if not number % 10:
            ask(broker, "GET", "/ready")
    with logged_in(broker.address, ROOT):
        assert private_mib(broker) - before_mib < 48


def test_one_padded_request_closes_nobody_else(start):
    broker = start(max_buffered="16MiB")
    with WireConnection(broker.address) as slow, WireConnection(broker.address) as large:
        slow.create_topic("t", 1)
        request = encode_request(PRODUCE, 9, **produce_fields("t", 0, batch_of(bytes(900_000))))
        slow.socket.sendall(request[:-1])
        padded = encode_request(METADATA, 1, topics=[])[4:] + bytes(2 * MIB)
        large.socket.sendall(len(padded).to_bytes(4) + padded)
        assert large.read_frame()
        slow.socket.sendall(request[-1:])
        assert slow.read_frame()


def test_an_idle_connection_is_closed_but_not_one_that_waits_for_the_broker(start, connect):
    broker = start(max_idle="200ms")
    with WireConnection(broker.address) as wire:
        wire.create_topic("t", 1)
        answer = wire.send(FETCH, 12, **fetch_fields("t", {0: 0}, wait_s=2))
        assert connect(broker.port).recv(1) == connect(broker.http_port).recv(1) == b""
        assert answer().responses[0].partitions[0].error_code == 0


@pytest.mark.parametrize("turns", range(5))
def test_a_connection_accepted_as_the_broker_stops_is_usable_or_known_to_be_lost(turns):
    class Protocol(asyncio.Protocol):
        transport = visit = None

        def connection_made(self, transport):
            self.transport = transport
            self.visit.connection_made(transport)

        def connection_lost(self, exc):
            self.transport = None

    async def answer(listener, client):
        protocol, (accepted, _) = Protocol(), listener.accept()
        protocol.visit = ConnectionState(ConnectionQuotas(Settings()), listener, accepted.close)
        attaching = asyncio.create_task(attach(accepted, protocol.visit, protocol, None))
        for _ in range(turns):
            await asyncio.sleep(0)
        attaching.cancel()
        await asyncio.wait([attaching])
        if protocol.transport:
            protocol.transport.write(b"!")
            assert client.recv(1) == b"!"
            protocol.transport.close()
        else:
            accepted.close()
            assert client.recv(1) == b""

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname(), timeout=10) as client,
    ):
        uvloop.run(answer(listener, client))
