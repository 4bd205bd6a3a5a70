"""The schema registry's routes, with no credentials and with each right on a topic."""

import json
import re

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

import headrace
from headrace.connection.bootstrap import Bootstrap
from headrace.connection.registry import Registry
from headrace_broker.access.acls import DENY, Op, Resource
from headrace_broker.schemas.rights import topic_of
from headrace_broker.web.registry import ROUTES
from tests.support.access import ROOT, acl, ask, basic, grant, new_user
from tests.support.registry import Rest, message_class, proto, record, reference, url_of

USE = {Op.READ, Op.WRITE}
SEE = USE | {Op.DESCRIBE, Op.DELETE}
ON_TOPIC = [*sorted(SEE), Op.ALTER_CONFIGS]
ANYONE = {*ON_TOPIC, None}
VERSIONS = "/subjects/{subject}/versions"
SUFFICIENT = {
    # The rights on the subject's topic, any one of which is enough.
    **{("GET", p): ANYONE for p in ("", "/", "/contexts", "/schemas/types", "/config", "/mode")},
    **{("GET", f"/schemas/ids/{{id}}{p}"): USE for p in ("", "/schema", "/subjects", "/versions")},
    **{("GET", f"/schemas/guids/{{id}}{p}"): USE for p in ("", "/ids")},
    **{("GET", f"{VERSIONS}/{{version}}{p}"): USE for p in ("", "/schema", "/referencedby")},
    **{("POST", f"/compatibility{VERSIONS}{p}"): USE for p in ("", "/{version}")},
    ("GET", "/schemas"): USE,
    ("GET", "/subjects"): SEE,
    ("GET", VERSIONS): SEE,
    ("POST", "/subjects/{subject}"): USE,
    ("POST", VERSIONS): {Op.WRITE},
    **{("GET", f"/{p}/{{subject}}"): set(ON_TOPIC) for p in ("config", "mode")},
    **{
        (m, f"/{p}/{{subject}}"): {Op.ALTER_CONFIGS}
        for m in ("PUT", "DELETE")
        for p in ("config", "mode")
    },
    **{(m, f"/{p}"): set() for m in ("PUT", "DELETE") for p in ("config", "mode")},
    ("DELETE", f"{VERSIONS}/{{version}}"): {Op.DELETE},
    ("DELETE", "/subjects/{subject}"): {Op.DELETE},
}


@pytest.fixture
def admin(guarded):
    return Rest(guarded, basic(ROOT.user, ROOT.password))


@pytest.fixture
def user(guarded, root):
    """Make a user with a right on some topics. Return its credentials, and the API as it."""

    def user(operation, *topics):
        made = new_user(root)
        if operation:
            grant(root, *(acl(made.user, operation, Resource.TOPIC, each) for each in topics))
        return made, Rest(guarded, basic(made.user, made.password))

    return user


def test_each_route_needs_a_login_and_one_of_its_rights(guarded, admin, user, topic):
    assert set(SUFFICIENT) == {(method, re.sub(r":[^}]+", "", path)) for method, path in ROUTES}
    made = admin.post(subject := f"{topic}-value", text := record(doc=topic))
    users = {operation: user(operation, topic)[0] for operation in ANYONE}
    bodies = {"config": {"compatibility": "FULL"}, "mode": {"mode": "READWRITE"}}

    def status(method, route, headers):
        id = made["guid" if "guids" in route else "id"]
        path = route.format(subject=subject, id=id, version=1)
        body = json.dumps(bodies.get(f"{route}/".split("/")[1], {"schema": text}))
        status, answer = ask(guarded, method, f"/registry{path}", body, headers)
        is_hidden = route in ("/schemas", "/subjects") and subject.encode() not in answer
        return 403 if status == 200 and is_hidden else status

    for route, sufficient in SUFFICIENT.items():
        assert {status(*route, headers) for headers in ({}, basic("root", "secret-no"))} == {401}
        statuses = {op: status(*route, basic(it.user, it.password)) for op, it in users.items()}
        assert {op for op in statuses if statuses[op] != 403} == sufficient, route
        assert set(statuses.values()) <= {200, 403, 404}, route


@pytest.mark.parametrize(
    ("subject", "topic"),
    [
        ("a-b-value", "a-b"),
        ("a-key", "a"),
        ("a-b-shop.v1.Click", "a-b"),
        *((each, each) for each in ("-value", "shop.Click", "orders-EU", "my-types.proto", "a")),
    ],
)
def test_a_subject_is_guarded_as_one_topic(subject, topic):
    assert topic_of(subject) == topic


def test_a_trainer_follows_references_and_a_producer_cannot_steal_by_them(
    guarded, root, admin, user, topic
):
    inner = admin.register(f"{topic}.a", record(name="A", doc=topic))
    uses_a, uses_b = (record({"name": "x", "type": t}, name=n) for t, n in ("AB", "BC"))
    admin.register(f"{topic}.b", uses_a, references=[reference("A", f"{topic}.a")])
    admin.register(f"{topic}.a", record("later", name="A"))
    for subject in (f"{topic}-value", f"{topic}.hidden"):
        id = admin.register(subject, uses_b, references=[reference("B", f"{topic}.b")])
    credentials, trainer = user(Op.READ, topic)
    registry = Registry.of(Bootstrap(guarded.address, credentials), None)
    assert [each.name for each in registry.writer(str(id)).imports] == ["A", "B"]
    assert registry.versions_of(str(id)) == {f"{topic}-value": 1}
    assert (
        trainer.get(f"/schemas/ids/{id}/subjects") == trainer.get("/subjects") == [f"{topic}-value"]
    )
    for path in (f"{topic}.a/versions/2", f"{topic}.a/versions/3", "absent/versions/1"):
        assert trainer.answer("GET", f"/subjects/{path}") == 40301

    credentials_of_thief, thief = user(Op.WRITE, "own")
    assert thief.post("own-value", uses_a, references=[reference("A", f"{topic}.a")]) == 40301
    with pytest.raises(headrace.AccessDenied, match="no right"):
        Registry.of(Bootstrap(guarded.address, credentials_of_thief), None).writer(str(inner))
    grant(root, acl(credentials.user, Op.READ, Resource.TOPIC, f"{topic}.a", permission=DENY))
    assert trainer.answer("GET", f"/schemas/ids/{inner}") == 40301


def test_a_protobuf_producer_registers_its_imports_with_a_right_on_its_topic_alone(
    guarded, root, user, topic
):
    file = f"geo/{topic}.proto"
    place, click = proto("message Place {}"), proto("message Click { Place at = 1; }", file)
    kind = message_class("Click", click, {file: place})
    for name in (topic, f"{topic}2"):
        credentials, producer = user(Op.WRITE, name)
        login = {"basic.auth.user.info": f"{credentials.user}:{credentials.password}"}
        with SchemaRegistryClient({"url": url_of(guarded), **login}) as client:
            ProtobufSerializer(kind, client)(kind(), SerializationContext(name, MessageField.VALUE))
    changed = {"text": proto("message Place { bool b = 1; }"), "schemaType": "PROTOBUF"}
    credentials, stranger = user(Op.WRITE, "own")
    assert stranger.post(file, **changed) == 40301
    assert stranger.answer("GET", f"/subjects/geo%2F{topic}.proto/versions/1") == 40301
    assert user(Op.READ, topic)[1].post(file, **changed) == 40301
    assert producer.post(file, **changed)["version"] == 2
    grant(root, acl(credentials.user, Op.WRITE, Resource.TOPIC, "*", permission=DENY))
    assert stranger.post(file, **changed) == 40301


def test_choosing_an_id_takes_a_right_on_the_cluster(root, user, topic):
    credentials, owner = user(Op.ALL, topic)
    owner("PUT", f"/mode/{topic}", {"mode": "IMPORT"})
    assert owner.post(topic, record(doc=topic), id=5000) == 40301
    grant(root, acl(credentials.user, Op.ALTER, Resource.CLUSTER, ""))
    assert owner.register(topic, record(doc=topic), id=5000) == 5000
