"""Headrace's own client of a registry, and `headrace schema`."""

import json
import pickle
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import headrace
from headrace.connection.bootstrap import Bootstrap
from headrace.connection.registry import Registry
from headrace_bench.harness.process import free_ports
from tests.support.access import basic
from tests.support.commands import fails, succeeds
from tests.support.registry import record, reference, url_of


@pytest.mark.parametrize("is_own", [True, False])
def test_a_writer_has_its_imports_in_order_even_when_soft_deleted(broker, rest, topic, is_own):
    def using(name, *others):
        text = record(*({"name": each.lower(), "type": each} for each in others), name=name)
        references = [reference(each, f"{topic}/{each}") for each in others]
        return rest.post(f"{topic}/{name}", text, references=references)

    *_, top = using("A"), using("B", "A"), using("C", "A"), using("D", "B", "C")
    for name in "DCBA":
        rest("DELETE", f"/subjects/{topic}%2F{name}")
    made = Registry.of(Bootstrap(broker.address), None if is_own else f"{url_of(broker)}/")
    for id in (str(top["id"]), top["guid"]):
        registry = pickle.loads(pickle.dumps(made))
        writer = registry.writer(id, (1, 0))
        assert (writer.id, writer.text, writer.message_indexes) == (id, top["schema"], (1, 0))
        assert [each.name for each in writer.imports] == ["A", "B", "C"]
        assert registry.schema_type(id) == "AVRO"
        assert registry.versions_of(id, subject=topic) == {f"{topic}/D": 1}
    for id in ("2000000000", "-5", "first"):
        with pytest.raises(headrace.DataError, match=id):
            made.writer(id)


@contextmanager
def other_registry(status, body):
    """Yield the address of a server with one answer, and the headers that it has been sent."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers)
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


def test_another_registry_is_sent_only_the_credentials_of_its_url(broker):
    target = Bootstrap(broker.address, headrace.Credentials("ada", "the broker's"))
    with other_registry(200, b'{"schema": "\\"int\\""}') as (address, seen):
        for login in ("", "key:s%2Fcret@"):
            assert Registry.of(target, f"http://{login}{address}").schema_type("1") == "AVRO"
    sent = [each["Authorization"] for each in seen]
    assert sent == [None, basic("key", "s/cret")["Authorization"]]


@pytest.mark.parametrize(
    ("status", "body", "error"),
    [
        (401, b"", headrace.AccessDenied),
        (403, b'{"message": "no"}', headrace.AccessDenied),
        (404, b'{"message": "Schema not found"}', headrace.DataError),
        (404, b"<html>", headrace.BrokerUnavailable),
        (200, b"<html>", headrace.BrokerUnavailable),
        (302, b"", headrace.BrokerUnavailable),
        (500, b'{"message": "down"}', headrace.BrokerUnavailable),
    ],
)
def test_a_failure_has_its_kind_and_hides_the_password(broker, status, body, error):
    with other_registry(status, body) as (address, seen):
        registry = Registry.of(Bootstrap(broker.address), f"http://key:hunter2@{address}")
        with pytest.raises(error, match=address) as caught:
            registry.writer("1")
    assert len(seen) == 1
    assert "hunter2" not in f"{caught.value} {registry!r} {vars(registry)}"


def test_a_url_that_is_wrong_or_unreachable_hides_the_password(broker):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    for url, error in [
        (f"https://key:hunter2@{address}", headrace.BrokerUnavailable),
        (f"http://key:hunter2/x@{address}", headrace.InvalidArgument),
        (f"key:hunter2@{address}", headrace.InvalidArgument),
        ("http://key:hunter2", headrace.InvalidArgument),
    ]:
        with pytest.raises(error) as caught:
            Registry.of(Bootstrap(broker.address), url).writer("1")
        assert "hunter2" not in str(caught.value)


def test_the_command_registers_lists_shows_and_deletes(broker, rest, topic, subject, tmp_path):
    def run(*arguments, by=succeeds):
        return by("schema", *arguments, "--broker", broker.address)

    rest.register(topic, record("city", name="Place"))
    (file := tmp_path / "click.json").write_text(record({"name": "at", "type": "Place"}), "utf-16")
    made = json.loads(run("register", subject, file, "--reference", f"Place={topic}", "--json"))
    assert (made["type"], made["references"]) == ("AVRO", [reference("Place", topic)])
    file.write_text(record({"name": "n", "type": "int"}))
    assert "Click.n" in run("register", subject, file, "--check", by=fails)
    assert "level is FULL" in run("register", subject, file, "--compatibility", "full", by=fails)
    assert rest.answer("GET", f"/config/{subject}") == 40408
    assert "version 2" in run("register", subject, file, "--compatibility", "none")

    assert json.loads(run("show", subject)) == json.loads(file.read_text())
    shown = run("show", "--id", made["guid"], "--json", "--registry", url_of(broker))
    assert json.loads(shown) == made | {"compatibility": "NONE"}
    run("delete", subject, "--version", 2)
    listed = json.loads(run("list", subject, "--deleted", "--json"))
    assert [(each["version"], each["deleted"]) for each in listed] == [(1, False), (2, True)]
    rows = [line.split() for line in run("list").splitlines()]
    assert [subject, "AVRO", "1", str(made["id"])] in rows
    assert "Erased 2" in run("delete", subject, "--permanent")
    assert "there is no subject" in run("show", subject, by=fails)
