"""Every Kafka API, with no credentials, with wrong ones, and with each right alone."""

import os
from contextlib import ExitStack
from itertools import product

import pytest
from kio.serial.errors import SerialError

import headrace
from headrace_bench.harness.kafka import Kafka
from headrace_bench.harness.process import free_ports
from headrace_bench.harness.wire import WireConnection, encode_request
from headrace_broker.access.acls import DENY, PREFIXED, Op, Resource
from headrace_broker.access.scram import Mechanism
from tests.access.requests import DENIALS, FOR_STRANGERS, VERSIONS, requests_about
from tests.support.access import ROOT, acl, grant, log_in, logged_in, new_user
from tests.support.apis import Api, Transactor, commit, create_topic, error_codes
from tests.support.commands import eventually, succeeds
from tests.support.records import batch_of, fetch, produce

LISTINGS = {Api.ListGroups, Api.ListTransactions, Api.DescribeCluster}
"""They leave out what may not be seen, and refuse nobody who has logged in."""


def furnish(wire, name):
    """Make a topic, a group and a transactional id of this name, and return the requests."""
    topic_id = create_topic(wire, name).topic_id
    eventually(lambda: not produce(wire, name, batch_of(b"private")).error_code)
    for kind in (0, 1):  # Kafka makes its coordinators' topics when it is first asked.
        wire.call(Api.FindCoordinator, 3, key=name, key_type=kind)
    eventually(lambda: not commit(wire, name, name, 1))
    eventually(lambda: not Transactor(wire, name).init())
    return requests_about(name, topic_id)


def every_request(requests):
    assert requests.keys() == VERSIONS.keys() - FOR_STRANGERS
    return [(api, version, fields) for api, fields in requests.items() for version in VERSIONS[api]]


@pytest.fixture
def requests(guarded, root, topic):
    """Whatever a test does with them must change nothing."""
    made, admin = furnish(root, topic), headrace.Admin(guarded.address, credentials=ROOT)

    def state():
        guarded.wait_until_spilled()
        return admin.list_topics(), admin.list_groups()

    before = state()
    yield every_request(made)
    assert state() == before


def nothing(wire):
    pass


def half_a_login(wire):
    wire.call(Api.SaslHandshake, 1, mechanism="SCRAM-SHA-256")
    assert wire.call(Api.SaslAuthenticate, 2, auth_bytes=b"n,,n=root,r=nonce").error_code == 0


def a_wrong_password(wire):
    assert log_in(wire, "root", "secret-wrong").error_code == 58


@pytest.mark.parametrize("greeting", [nothing, half_a_login, a_wrong_password])
def test_a_stranger_is_served_nothing(guarded, requests, greeting, tally):
    if greeting is a_wrong_password:  # Each failure is made to wait.
        requests = {api: (api, *rest) for api, *rest in requests}.values()
    for api, version, fields in requests:
        with WireConnection(guarded.address) as wire:
            greeting(wire)
            with pytest.raises(ConnectionError):
                wire.call(api, version, **fields)
    tally(refusals=len(requests))


def test_a_request_sent_behind_a_login_waits_for_its_verdict(guarded, requests):
    api, version, fields = requests[0]
    with WireConnection(guarded.address) as wire:
        wire.call(Api.SaslHandshake, 1, mechanism="PLAIN")
        login = encode_request(Api.SaslAuthenticate, 2, auth_bytes=b"\0root\0secret-wrong")
        wire.socket.sendall(login + encode_request(api, version, **fields))
        wire.read_frame()
        with pytest.raises(ConnectionError):
            wire.read_frame()


def test_a_user_with_no_rights_is_denied_everything(guarded, root, topic, requests, tally):
    with logged_in(guarded.address, new_user(root)) as wire:
        for api, version, fields in requests:
            answer = wire.call(api, version, **fields)
            assert "private" not in repr(answer)
            if api in LISTINGS or (api is Api.DescribeLogDirs and version < 3):  # It has no code.
                assert topic not in repr(answer)
            else:
                assert DENIALS & set(error_codes(answer)), (api, version, answer)
        everything = wire.call(Api.Metadata, 1, topics=None)
        assert everything.topics == ()
    tally(requests=len(requests))


def test_plain_takes_the_password_that_was_set_last(guarded, root):
    user, salted = new_user(root), Mechanism.SHA512.salted(b"secret-new", b"salt", 4096)
    keys = {"mechanism": 2, "iterations": 4096, "salt": b"salt", "salted_password": salted}
    root.call(
        Api.AlterUserScramCredentials, 0, deletions=[], upsertions=[{"name": user.user, **keys}]
    )
    for password, code in {user.password: 58, "secret-new": 0}.items():
        with WireConnection(guarded.address) as wire:
            assert log_in(wire, user.user, password).error_code == code


def test_a_stranger_cannot_tell_which_users_exist(guarded):
    as_root = os.environ | {"HEADRACE_USER": ROOT.user, "HEADRACE_PASSWORD": ROOT.password}
    succeeds("user", "add", "ada", "--broker", guarded.address, input="secret-1", env=as_root)

    def challenge(user):
        with WireConnection(guarded.address) as wire:
            wire.call(Api.SaslHandshake, 1, mechanism="SCRAM-SHA-512")
            first = f"n,,n={user},r=nonce".encode()
            return wire.call(Api.SaslAuthenticate, 2, auth_bytes=first).auth_bytes.split(b",")[1:]

    def refusal(user):
        with WireConnection(guarded.address) as wire:
            return log_in(wire, user, "secret-wrong")

    assert challenge("nobody") == challenge("nobody") != challenge("no one")
    assert len({tuple(map(len, challenge(user))) for user in ("nobody", "root", "ada")}) == 1
    assert refusal("nobody") == refusal("root")


def test_changes_reach_connections_that_are_open(guarded, root, topic):
    user = new_user(root)
    create_topic(root, topic)
    produce(root, topic, batch_of(b"a"))
    with logged_in(guarded.address, user) as wire:
        assert fetch(wire, topic, 0).error_code == 29
        grant(root, acl(user.user, Op.READ, Resource.TOPIC, topic))
        assert fetch(wire, topic, 0).records
        grant(root, acl(user.user, Op.ALL, Resource.TOPIC, "*", permission=DENY))
        assert fetch(wire, topic, 0).error_code == 29
        new_user(root, user.user)
        with pytest.raises(ConnectionError):
            fetch(wire, topic, 0)


TOPIC, GROUP, CLUSTER, ID = list(Resource)[:4]
_OPS = [op for op in Op if op <= Op.ALTER_CONFIGS and op != Op.CLUSTER_ACTION]
CASES = [
    [],
    *([(op, resource, {})] for op, resource in product(_OPS, (TOPIC, CLUSTER))),
    *([(op, GROUP, {})] for op in (Op.READ, Op.DELETE, Op.DESCRIBE)),
    *([(op, ID, {})] for op in (Op.WRITE, Op.DESCRIBE)),
    *(
        [(Op.WRITE, ID, {}), (Op.ALL, GROUP, {}), (op, TOPIC, {})]
        for op in (Op.READ, Op.WRITE, Op.DESCRIBE, Op.CREATE)
    ),
    [(Op.ALL, TOPIC, {}), (Op.READ, TOPIC, {"permission": DENY})],
    [(Op.READ, TOPIC, {}), (Op.DESCRIBE, TOPIC, {"permission": DENY})],
    [(Op.ALL, TOPIC, {"pattern": PREFIXED})],
    [(Op.READ, TOPIC, {"host": "127.0.0.1"}), (Op.WRITE, TOPIC, {"host": "127.0.0.2"})],
]


def verdicts(admin, address, users):
    """Return, for each case and API, the denials and whether the name was shown."""
    names = [user.user for user in users]
    requests = [furnish(admin, name) for name in names]
    for name, case in zip(names, CASES, strict=True):
        grant(admin, *(acl(name, op, resource, name, **more) for op, resource, more in case))
    grant(admin, acl(names[0], Op.READ, TOPIC, "last"))
    with logged_in(address, users[0]) as wire:  # Kafka applies ACLs in order, and late.
        eventually(lambda: fetch(wire, "last", 0).error_code != 29)
    found = {}
    for number, user in enumerate(users):
        with logged_in(address, user) as wire:
            for api, fields in requests[number].items():
                try:
                    answer = wire.call(api, VERSIONS[api][-1], **fields)
                except (SerialError, ValueError):
                    assert api is Api.DescribeTransactions  # kio cannot read a start time of -1.
                    answer = ()
                shown = api in LISTINGS and user.user in repr(answer)
                found[repr(CASES[number]), api.name] = DENIALS & set(error_codes(answer)), shown
    return found


@pytest.mark.timeout(600)
@pytest.mark.usefixtures("kafka_jars")
def test_each_right_allows_what_it_does_in_kafka(guarded, root, tmp_path, tally):
    users = [new_user(root) for _ in CASES]
    ours = verdicts(root, guarded.address, users)
    ports = free_ports(3)
    names = ("PLAINTEXT", "CONTROLLER", "SASL_PLAINTEXT")
    listeners = ",".join(f"{n}://127.0.0.1:{port}" for n, port in zip(names, ports, strict=True))
    known = " ".join(f'user_{user.user}="{user.password}"' for user in users)
    settings = {
        "listeners": listeners,
        "advertised.listeners": listeners,
        "listener.security.protocol.map": "CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,"
        "SASL_PLAINTEXT:SASL_PLAINTEXT",
        "sasl.enabled.mechanisms": "PLAIN",
        "listener.name.sasl_plaintext.plain.sasl.jaas.config": (
            f"org.apache.kafka.common.security.plain.PlainLoginModule required {known};"
        ),
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
        "offsets.topic.num.partitions": 1,
        "transaction.state.log.num.partitions": 1,
    }
    with ExitStack() as stack:
        kafka = stack.enter_context(Kafka(tmp_path, settings, ports[:2]))
        admin = stack.enter_context(WireConnection(kafka.address))
        theirs = verdicts(admin, f"127.0.0.1:{ports[2]}", users)
    differences = [f"{key}: {ours[key]}, not {it}" for key, it in theirs.items() if ours[key] != it]
    assert not differences, "\n".join(differences)
    tally(verdicts=len(ours), denials=sum(bool(codes) for codes, _ in ours.values()))
