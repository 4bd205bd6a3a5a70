"""Confluent's REST API: what each route answers, and with which error code it refuses."""

import json
import subprocess
import sys
import uuid
from urllib.request import Request, urlopen

import pytest

from tests.support.access import ask
from tests.support.registry import Rest, proto, record, reference, url_of

REQUIRED = {"name": "needed", "type": "int"}


@pytest.fixture
def unique(topic):
    """Make records that no other test has registered."""
    return lambda *fields, **more: record(*fields, doc=topic, **more)


def test_a_schema_is_found_by_each_of_its_names(rest, subject, unique):
    first, second = (rest.post(subject, unique(*fields)) for fields in ("a", "ab"))
    assert (second["id"] - first["id"], second["version"]) == (1, 2)
    versions = f"/subjects/{subject}/versions"
    for path in ("/2", "/latest", "/-1"):
        assert rest.get(versions + path) == second
    assert rest.get(f"/schemas/ids/{first['id']}") == first
    assert rest.get(f"/schemas/guids/{first['guid']}") == first
    assert rest("POST", f"/subjects/{subject}", {"schema": unique("a")}) == first
    for path in (f"{versions}/1/schema", f"/schemas/ids/{first['id']}/schema"):
        assert rest.get(path) == json.loads(unique("a"))
    assert rest.get(versions) == [1, 2]
    assert rest.get(f"{versions}?offset=1&limit=1") == [2]
    assert rest.get(f"/subjects?subjectPrefix={subject}") == [subject]
    assert rest.get(f"/schemas?subjectPrefix={subject}") == [first, second]
    assert rest.get(f"/schemas?subjectPrefix=:*:{subject}&latestOnly=true") == [second]
    assert rest.get(f"/schemas?subjectPrefix={subject}&offset=1&limit=5") == [second]
    assert sorted(rest.get("/schemas/types")) == ["AVRO", "JSON", "PROTOBUF"]


def test_identical_schemas_have_one_id_in_every_subject(rest, subject, topic, unique):
    id = rest.register(subject, unique("a", name="Click", namespace="shop"))
    respelt = json.loads(unique({"default": "", "type": {"type": "string"}, "name": "a"}))
    text = json.dumps(respelt | {"name": "shop.Click"}, indent=4)
    assert rest.register(subject, text) == rest.register(other := f"{topic}/other", text) == id
    assert rest.get(f"/subjects/{subject}/versions") == [1]
    assert rest.get(f"/schemas/ids/{id}/subjects") == [subject, other]
    assert rest.get(f"/schemas/ids/{id}/versions")[1] == {"subject": other, "version": 1}


@pytest.mark.parametrize(
    ("kind", "text", "guid"),
    [
        ("AVRO", record("a"), "6f096c98-3b73-ffc6-7b2c-c0a116fa3c5c"),
        ("JSON", '{"type": "string"}', "e77b9e73-17cb-f219-9de0-b38c2d58cc51"),
        ("PROTOBUF", proto("message M { bool a = 1; }"), "b5f104d9-800b-c2af-a800-bb0f1fd4536d"),
    ],
    ids=["avro", "json", "protobuf"],
)
def test_a_schema_keeps_the_guid_under_which_it_is_stored(rest, subject, kind, text, guid):
    assert rest.post(subject, text, schemaType=kind)["guid"] == guid


def test_normalizing_ignores_the_order_of_a_json_schemas_keys(rest, subject, topic):
    one, other = {"title": topic, "type": "object"}, {"type": "object", "title": topic}
    path, bodies = f"/subjects/{subject}", [{"schema": json.dumps(s)} for s in (one, other)]
    one, other = (body | {"schemaType": "JSON"} for body in bodies)
    id = rest("POST", f"{path}/versions?normalize=true", other)["id"]
    assert rest.answer("POST", path, other) == 40403
    assert (
        rest("POST", f"{path}?normalize=True", other)["id"] == rest("POST", path, one)["id"] == id
    )
    rest("PUT", f"/config/{subject}", {"normalize": True})
    assert rest("POST", path, other)["id"] == id


def test_each_refusal_has_confluents_code(rest, subject, unique):
    rest.register(subject, unique())
    versions, body = f"/subjects/{subject}/versions", {"schema": unique("z")}
    for code, *request in [
        (40401, "GET", "/subjects/absent/versions"),
        (40401, "GET", "/subjects/absent/versions/latest"),
        (40401, "POST", "/subjects/absent", body),
        (40401, "DELETE", "/subjects/absent"),
        (40402, "GET", f"{versions}/2"),
        (40402, "POST", f"/compatibility{versions}/2", body),
        (40403, "POST", f"/subjects/{subject}", body),
        (40403, "GET", "/schemas/ids/2000000000"),
        (40403, "GET", "/schemas/ids/first"),
        (40403, "GET", f"/schemas/guids/{uuid.uuid4()}"),
        (40408, "GET", f"/config/{subject}"),
        (40409, "GET", f"/mode/{subject}"),
        (40901, "POST", versions, {"schema": unique(REQUIRED)}),
        (40901, "POST", versions, {"schema": "{}", "schemaType": "JSON"}),
        (42201, "POST", versions, {}),
        (42201, "POST", versions, {"schema": "{"}),
        (42201, "POST", versions, {"schema": {"type": "int"}}),
        (42201, "POST", versions, body | {"schemaType": "XML"}),
        (42201, "POST", versions, body | {"references": [reference("a", "absent")]}),
        (42201, "POST", versions, body | {"version": 7}),
        (42202, "GET", f"{versions}/0"),
        (42202, "GET", f"{versions}/{'9' * 5000}"),
        (42203, "PUT", f"/config/{subject}", {"compatibility": "SIDEWAYS"}),
        (42204, "PUT", f"/mode/{subject}", {"mode": "FORWARD"}),
        (42205, "POST", versions, body | {"id": 7}),
        (42205, "PUT", f"/config/{subject}", {"compatibilityGroup": "major"}),
        (42208, "POST", "/subjects/:.other:a/versions", body),
        (42208, "POST", "/subjects/a%00/versions", body),
        (42209, "POST", versions, {"schema": record(doc="." * 300_000)}),
        (42210, "POST", versions, body | {"ruleSet": {"domainRules": [{"name": "encrypt"}]}}),
        (404, "GET", "/associations/resources/-/topic"),
        (405, "PUT", versions),
        (400, "GET", "/subjects?deleted=perhaps"),
        (413, "POST", versions, {"schema": "." * (1 << 20)}),
    ]:
        assert rest.answer(*request) == code, request[:2]
    assert rest.get(versions) == [1]


def test_answers_have_the_content_type_that_is_asked_for(broker):
    own = "application/vnd.schemaregistry.v1+json"
    for accepted, given in [("*/*", own), ("application/json",) * 2, (f"text/html, {own}", own)]:
        with urlopen(Request(f"{url_of(broker)}/subjects", headers={"Accept": accepted})) as answer:
            assert answer.headers["Content-Type"] == given
    assert ask(broker, "GET", "/registry") == (200, b"{}")


def test_a_soft_deleted_schema_resolves_and_an_erased_ones_id_is_not_used_again(
    rest, subject, unique
):
    path = f"/subjects/{subject}"
    first, second = (rest.register(subject, unique(*fields)) for fields in ("a", "ab"))
    assert rest.answer("DELETE", f"{path}/versions/2?permanent=true") == 40407
    assert rest("DELETE", f"{path}/versions/latest") == 2
    assert rest.answer("DELETE", f"{path}/versions/2") == 40406
    assert rest.answer("GET", f"{path}/versions/2") == 40402
    assert rest.get(f"{path}/versions/2?deleted=true")["id"] == second
    assert rest.get(f"{path}/versions?deletedOnly=true") == [2]
    assert rest.get(f"/schemas/ids/{second}")["deleted"]
    assert rest.get(f"/schemas/ids/{second}/versions") == []
    assert rest.post(subject, unique(*"ab")) | {"id": second, "version": 3} == rest.get(
        f"{path}/versions/latest"
    )

    rest("PUT", f"/config/{subject}", {"compatibility": "none"})
    assert rest.answer("DELETE", f"{path}?permanent=true") == 40405
    assert rest("DELETE", path) == [1, 3]
    assert rest.answer("DELETE", path) == 40404
    assert subject not in rest.get("/subjects")
    assert subject in rest.get("/subjects?deleted=true")
    assert rest("DELETE", f"{path}?permanent=true") == [1, 2, 3]
    assert subject not in rest.get("/subjects?deleted=true")
    assert rest.answer("GET", f"/schemas/ids/{first}") == 40403
    assert rest.answer("GET", f"/config/{subject}") == 40408
    assert rest.register(subject, unique("a")) > second


def test_a_subject_with_more_versions_than_fit_in_a_commit_is_deleted_whole(rest, subject, unique):
    rest("PUT", f"/config/{subject}", {"compatibility": "NONE"})
    ids = [rest.register(subject, unique(f"f{n}")) for n in range(45)]
    assert rest.erase(f"/subjects/{subject}") == list(range(1, 46))
    assert all(rest.answer("GET", f"/schemas/ids/{id}") == 40403 for id in ids)


def test_a_version_outlives_the_schemas_that_refer_to_it(rest, subject, topic, unique):
    rest.register(topic, unique("city", name="geo.Place"))
    text, references = (
        unique({"name": "at", "type": "geo.Place"}),
        [reference("geo.Place", topic, -1)],
    )
    assert rest.post(subject, text) == 42201
    user = rest.post(subject, text, references=references)
    assert user["references"] == [reference("geo.Place", topic, 1)]
    assert rest.get(f"/subjects/{topic}/versions/1/referencedby") == [user["id"]]
    assert rest.answer("DELETE", f"/subjects/{topic}") == 42206
    rest("DELETE", f"/subjects/{subject}")
    rest("DELETE", f"/subjects/{topic}")
    assert rest.answer("DELETE", f"/subjects/{topic}?permanent=true") == 42206
    rest("DELETE", f"/subjects/{subject}?permanent=true")
    rest("DELETE", f"/subjects/{topic}?permanent=true")


def test_a_transitive_level_checks_every_version(rest, subject, unique):
    for text in (unique(), unique(REQUIRED | {"default": 0})):
        rest.register(subject, text)
    body, path = {"schema": unique(REQUIRED)}, f"/compatibility/subjects/{subject}/versions"
    assert (
        rest("POST", path, body) == rest("POST", f"{path}/latest", body) == {"is_compatible": True}
    )
    [message] = rest("POST", f"{path}/1?verbose=true", body)["messages"]
    assert "version 1" in message
    assert "Click.needed" in message
    level = {"compatibility": "BACKWARD_TRANSITIVE"}
    assert rest("PUT", f"/config/{subject}", level) == level
    assert rest("POST", path, body) == {"is_compatible": False}
    assert rest.post(subject, body["schema"]) == 40901
    assert not rest("POST", f"{path}?verbose=true", {"schema": "{"})["is_compatible"]
    assert rest("DELETE", f"/config/{subject}") == {"compatibilityLevel": "BACKWARD_TRANSITIVE"}
    assert rest.get(f"/config/{subject}?defaultToGlobal=true") == {"compatibilityLevel": "BACKWARD"}
    assert rest.post(subject, body["schema"])["version"] == 3


def test_modes_stop_changes_and_import_given_ids_and_the_size_is_limited(start):
    rest = Rest(start(max_registry_size="8KiB"))
    rest.register("erased", '"int"')
    rest.erase("/subjects/erased")
    assert rest("PUT", "/mode", {"mode": "IMPORT"}) == rest.get("/mode") == {"mode": "IMPORT"}
    assert rest.post("a", record()) == 42205
    assert rest.post("a", record(), id=1) == 42205
    guid = str(uuid.uuid4())
    for _ in range(2):
        rest.register("a", record(REQUIRED), id=100_002, version=7, guid=guid)
        rest.register("a", record(), id=100_001, version=3)
    assert rest.post("b", record("x"), id=100_001) == 42205
    assert rest.post("a", record("x"), id=5, version=3) == 42205
    assert rest.get("/subjects/a/versions") == [3, 7]
    assert rest.get(f"/schemas/guids/{guid}")["id"] == 100_002

    rest("PUT", "/mode", {"mode": "READONLY"})
    assert rest.post("a", record("x")) == rest.answer("DELETE", "/subjects/a").code == 42205
    assert rest.register("a", record()) == 100_001
    rest("PUT", "/mode/a", {"mode": "READWRITE"})
    added = rest.post("a", record("x"))
    assert (added["id"], added["version"]) == (100_003, 8)
    assert rest.answer("PUT", "/mode/a", {"mode": "IMPORT"}) == 42205
    rest("PUT", "/mode/a?force=true", {"mode": "IMPORT"})
    assert rest("DELETE", "/mode/a") == {"mode": "IMPORT"}
    rest("DELETE", "/mode")

    rest("PUT", "/config", {"compatibility": "FULL"})
    assert rest.post("a", record("x", REQUIRED)) == 40901
    rest.register("large", record(doc="." * 3000))
    assert "max_registry_size" in rest.post("larger", record(doc="," * 3000)).message
    rest.erase("/subjects/large")
    rest.register("larger", record(doc="," * 3000))


def test_the_broker_itself_imports_no_schema_library_and_a_missing_one_is_named():
    code = """
import sys
import headrace_broker.app.broker
assert not [name for name in sys.modules if name.startswith(("avro", "google.protobuf", "grpc"))]
from headrace_broker.schemas.formats import checks, sources
sys.modules["avro"] = sys.modules["google"] = None
for kind in ("AVRO", "PROTOBUF"):
    try:
        checks.parse(kind, sources.Source("x"), normalize=False)
    except ImportError as error:
        print(error)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    avro, protobuf = result.stdout.splitlines() or [result.stderr]
    assert "`avro` extra" in avro
    assert "`protobuf` extra" in protobuf
