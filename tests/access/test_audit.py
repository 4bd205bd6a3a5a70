"""The audit log has every change and every refusal, and stays small under a flood."""

import json

import pytest

import headrace
from headrace_bench.harness.wire import WireConnection
from headrace_broker.access.acls import Op, Resource
from tests.access.requests import VERSIONS
from tests.access.test_kafka_listener import LISTINGS, furnish
from tests.support.access import (
    GUARDED,
    ROOT,
    acl,
    add_root,
    ask,
    basic,
    grant,
    log_in,
    logged_in,
    new_user,
)
from tests.support.apis import Api, create_topic, set_config
from tests.support.commands import eventually
from tests.support.tables import numbered

AS_ROOT = basic(ROOT.user, ROOT.password)


def entries(broker, **wanted):
    path = broker.data_dir / "audit.jsonl"
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [each for each in map(json.loads, lines) if wanted.items() <= each.items()]


def test_every_kafka_api_that_changes_something_is_recorded(guarded, root, topic):
    requests, user = furnish(root, topic), new_user(root, f"user-{topic}")
    grant(root, *(acl(user.user, Op.ALL, Resource(kind), "*") for kind in (2, 3, 4, 5)))
    with logged_in(guarded.address, user) as wire:
        for api, fields in requests.items():
            if api not in (Api.JoinGroup, Api.DescribeTransactions):
                wire.call(api, VERSIONS[api][-1], **fields)
    [deleted] = eventually(lambda: entries(guarded, user=user.user, action="DeleteTopics"))
    assert (
        deleted.items()
        >= {
            "resource": f"topic:{topic}",
            "host": "127.0.0.1",
            "allowed": True,
            "error": None,
        }.items()
    )
    verbs = ("Alter", "Create", "Delete", "Elect", "OffsetCommit")
    changing = {a.name for a in requests if any(v in a.name for v in verbs)} - {"TxnOffsetCommit"}
    assert {each["action"] for each in entries(guarded, user=user.user)} == changing
    [made] = entries(guarded, resource=f"user:{user.user}")
    assert (made["user"], made["details"]["password"]) == ("root", "set")


def test_every_kafka_apis_refusal_is_recorded(start, tmp_path):
    add_root(tmp_path / "broker")
    with logged_in((broker := start(**GUARDED)).address, ROOT) as root:
        asked = {api: fields for api, fields in furnish(root, "t").items() if api not in LISTINGS}
        for api, fields in asked.items():
            with logged_in(broker.address, new_user(root, api.name)) as wire:
                wire.call(api, VERSIONS[api][-1], **fields)
    broker.stop()
    assert {each["user"] for each in entries(broker, allowed=False)} == {api.name for api in asked}


def test_http_changes_and_refusals_are_recorded(guarded, root, topic):
    user, schema = new_user(root), json.dumps({"schema": '"int"'})
    with headrace.Producer(guarded.address, credentials=ROOT) as producer:
        producer.send_table(topic, numbered(3))
    headrace.read_table(guarded.address, topic, snapshot="s", credentials=ROOT)
    for path in (f"/registry/subjects/{topic}/versions", f"/registry/subjects/{topic}"):
        assert ask(guarded, "POST", path, schema, AS_ROOT)[0] == 200
    for who in (basic(user.user, "secret-wrong"), basic(user.user, user.password), AS_ROOT):
        ask(guarded, "GET", "/api/v1/backup" + "s" * (who is AS_ROOT), None, who)
        ask(guarded, "DELETE", f"/api/v1/topics/{topic}", None, who)
    eventually(lambda: len(entries(guarded, resource=f"topic:{topic}")) == 4)
    assert [
        (e["user"], e["action"], e["allowed"]) for e in entries(guarded, resource=f"topic:{topic}")
    ] == [
        ("root", "create on first use", True),
        ("root", "name a snapshot", True),
        (user.user, "delete", False),
        ("root", "DELETE /api/v1/topics/{name}", True),
    ]
    assert len(entries(guarded, resource=f"subject:{topic}")) == 1
    refused = entries(guarded, user=user.user, resource="listener:http")
    assert [each["action"] for each in refused] == ["log in", "GET /api/v1/backup"]


def test_a_flood_of_refusals_is_counted_and_hides_no_change(start, tmp_path):
    add_root(tmp_path / "broker")
    with logged_in((broker := start(**GUARDED)).address, ROOT) as root:
        set_config(root, "0", "ssl.key.password", "secret-of-a-key", kind=4)
        with WireConnection(broker.address) as wire:
            log_in(wire, "secret-typed-as-a-name", "x")
        with pytest.raises(ConnectionError), WireConnection(broker.address) as wire:
            create_topic(wire, "t")
        with logged_in(broker.address, new_user(root, "ada")) as wire:
            for name in ["same\n"] * 500 + [f"t{number}" for number in range(500)]:
                create_topic(wire, name)
        create_topic(root, "real")
    broker.stop()
    assert len(found := entries(broker)) < 110
    assert sum(e.get("repeats") or e.get("count") or not e["allowed"] for e in found) == 1002
    assert entries(broker, resource="topic:real", allowed=True)
    assert "secret-" not in str(found)
