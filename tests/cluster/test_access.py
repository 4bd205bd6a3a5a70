"""One set of users and ACLs for a whole cluster, and a brokers' port that is for brokers alone."""

import asyncio
import socket
from contextlib import asynccontextmanager, suppress

import confluent_kafka
import pytest
import trustme

from headrace.errors import Error
from headrace_bench.harness.etcd import Etcd, MutualTls
from headrace_bench.harness.headrace import Headrace
from headrace_broker.access.acls import Op, Resource
from headrace_broker.errors import ApiError, Code
from headrace_broker.net.peer_connection import PeerUnavailable
from headrace_broker.net.peer_handshake import PeerAuthenticator
from headrace_broker.net.peer_rpc import PeerMethod, PeerRpc
from headrace_broker.settings import Settings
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
from tests.support.apis import Api, Transactor, create_topic
from tests.support.clusters import client_settings
from tests.support.commands import eventually
from tests.support.records import batch_of, produce

ECHO = PeerMethod("echo", str, str)


def test_users_and_rights_hold_on_every_broker_and_outlive_the_first(start_cluster, tmp_path):
    add_root(tmp_path / "cluster" / "0")
    cluster = start_cluster(0, **GUARDED)
    first, second = cluster.start(0), cluster.start(1)
    with logged_in(first.address, ROOT) as root:
        create_topic(root, "t", factor=2)
        user = new_user(root)
        grant(root, right := acl(user.user, Op.WRITE, Resource.TOPIC, "t"))
        writer = Transactor(root, "guarded")
        root.call(Api.FindCoordinator, 3, key=writer.id, key_type=1)
    assert first.stop() == 0
    with logged_in(second.address, user) as wire, logged_in(second.address, ROOT) as root:
        assert not produce(wire, "t", batch_of(b"allowed")).error_code
        writer.wire = root
        eventually(lambda: not writer.init())
        assert not writer.add("t")
        writer.wire = wire
        assert writer.send("t", b"forged") == Code.TRANSACTIONAL_ID_AUTHORIZATION_FAILED
        with logged_in(cluster.start(0).address, ROOT) as elsewhere:
            grant(elsewhere, right | {"permission_type": 2})
        assert produce(wire, "t", batch_of(b"denied")).error_code == Code.TOPIC_AUTHORIZATION_FAILED


def test_auth_is_on_for_all_of_a_cluster_or_for_none(start_cluster, tmp_path):
    add_root(tmp_path / "cluster" / "0")
    cluster = start_cluster(0)
    guarded = cluster.start(0, **GUARDED)
    with pytest.raises(Error, match="this cluster has auth on, and this broker has it off"):
        cluster.start(1, allow_unauthenticated=True)
    with pytest.raises(Error, match="broker 0 is running with auth on"):
        cluster.start(1, turn_auth_off=True)
    assert guarded.stop() == 0
    with pytest.raises(Error, match="this cluster has auth on"):
        cluster.start(0)
    cluster.start(0, turn_auth_off=True)
    with pytest.raises(Error, match="broker 0 is running with auth off"):
        cluster.start(1, **GUARDED)
    assert ask(cluster.start(1), "GET", "/api/v1/topics")[0] == 200


def test_a_seeded_folder_does_not_bring_back_a_user_who_was_removed(start_cluster, tmp_path):
    for node_id in (0, 1):
        add_root(tmp_path / "cluster" / str(node_id))
    cluster = start_cluster(0, auth="sasl", super_users="root,ada")
    with logged_in(cluster.start(0).address, ROOT) as root:
        ada = new_user(root, "ada")
        deletions = [{"name": "root", "mechanism": mechanism} for mechanism in (1, 2)]
        root.call(Api.AlterUserScramCredentials, 0, deletions=deletions, upsertions=[])
    cluster.start(1)
    for broker in cluster.brokers.values():
        assert ask(broker, "GET", "/api/v1/topics", headers=basic("root", ROOT.password))[0] == 401
        assert ask(broker, "GET", "/api/v1/topics", headers=basic("ada", ada.password))[0] == 200


@pytest.fixture
def identity(tmp_path):
    authority, ca, path = trustme.CA(), tmp_path / "ca.pem", tmp_path / "identity.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(path)
    return MutualTls(ca, path)


def test_a_cluster_replicates_with_tls_to_etcd_to_clients_and_between_brokers(
    tmp_path, hot_dir, identity
):
    with Etcd(tmp_path / "etcd", tls=identity) as etcd:
        settings = {
            "etcd": f"https://127.0.0.1:{etcd.port}",
            "etcd_ca": identity.ca,
            "etcd_cert": identity.identity,
            "tls_cert": identity.identity,
            "min_insync_replicas": 2,
        }
        with Headrace(tmp_path / "a", hot_dir=hot_dir, hot_size="16MiB", shards=2, **settings) as a:
            trust = {"security_protocol": "SSL", "ssl_ca_location": str(identity.ca)}
            producer, outcomes = confluent_kafka.Producer(client_settings(a.address, **trust)), []
            producer.produce(
                "t", bytes(900_000), on_delivery=lambda error, _: outcomes.append(error)
            )
            producer.flush(60)
            assert outcomes == [None]
            assert sorted(producer.list_topics("t").topics["t"].partitions[0].isrs) == [0, 1]
    assert "Traceback" not in a.log


@asynccontextmanager
async def serving(secret, settings):
    """Yield the address of a broker 1 that echoes, and what it has been asked."""
    heard = []

    async def echo(text):
        heard.append(text)
        if not text:
            raise ApiError(Code.INVALID_REQUEST, "say something")
        return text

    peers = PeerRpc(PeerAuthenticator(1, secret, settings), lambda _: None)
    peers.register_handler(ECHO, echo)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, task = listener.getsockname(), asyncio.create_task(peers.serve(listener))
        try:
            yield address, heard
        finally:
            task.cancel()
            await asyncio.wait([task])


@pytest.mark.parametrize("is_encrypted", [False, True])
async def test_only_a_broker_of_the_same_cluster_is_heard(identity, is_encrypted):
    settings = Settings(tls_cert=identity.identity if is_encrypted else None)
    async with serving(b"ours", settings) as (address, heard):
        own, other = (
            PeerRpc(PeerAuthenticator(0, s, settings), lambda _: address) for s in (b"ours", b"x")
        )
        assert await own.call(1, ECHO, large := "x" * 100_000) == large
        with pytest.raises(ApiError, match="say something"):
            await own.call(1, ECHO, "")
        with pytest.raises(PeerUnavailable):
            await other.call(1, ECHO, "of another cluster")
        with pytest.raises(PeerUnavailable):
            await own.call(2, ECHO, "meant for another broker")
        own.disconnect(1)
        assert heard == [large, ""]


async def test_a_broker_that_says_nothing_is_reported_as_silent():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        peers = PeerRpc(PeerAuthenticator(0, b"ours", Settings()), lambda _: listener.getsockname())
        with pytest.raises(PeerUnavailable, match=r"cannot reach broker 1 .*: it does not answer"):
            await peers.call(1, ECHO, "anyone there?", timeout_s=0.05)


@pytest.mark.parametrize(
    "greeting", [b"GET / HTTP/1.1\r\n\r\n", b"\1\0\0\0\0\0\0\0\xc1", b"\xff" * 8]
)
async def test_whoever_is_no_broker_is_hung_up_on(greeting):
    async with serving(b"ours", Settings()) as (address, heard):
        reader, writer = await asyncio.open_connection(*address)
        writer.write(greeting)
        with suppress(ConnectionResetError):
            assert len(await reader.read()) < 64  # A challenge at most.
        writer.close()
        assert heard == []
