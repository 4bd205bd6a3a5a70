"""Calling a broker's schema registry, and the schemas that tests give it."""

import json
from urllib.parse import quote

from google.protobuf.message_factory import GetMessageClass

from headrace.connection.feed import SchemaImport
from headrace.decoding.proto_files import load_file
from tests.support.access import ask


def url_of(broker):
    return f"http://127.0.0.1:{broker.http_port}/registry"


def record(*fields, name="Click", **more):
    """Return an Avro record. A field is a name, for an optional string, or its whole JSON."""
    fields = [
        {"name": each, "type": "string", "default": ""} if isinstance(each, str) else each
        for each in fields
    ]
    return json.dumps({"type": "record", "name": name, "fields": fields, **more})


def proto(body, *imports):
    lines = [f'import "{name}";' for name in imports]
    return "\n".join(['syntax = "proto3";', *lines, body])


def message_class(name, text, imports):
    """Return a message's class, as protoc would generate it. `imports` has sources by file name."""
    file = load_file(text, [SchemaImport(*each) for each in imports.items()])
    return GetMessageClass(file.message_types_by_name[name])


def reference(name, subject, version=1):
    return {"name": name, "subject": subject, "version": version}


class Rest:
    """The REST API of one broker, as one user."""

    def __init__(self, broker, headers=()):
        self._broker, self._headers = broker, headers

    def answer(self, method, path, body=None):
        """Return the JSON of a success, or the `error_code` of a failure as a `Refused`."""
        data = None if body is None else json.dumps(body)
        status, text = ask(self._broker, method, f"/registry{path}", data, self._headers)
        answer = json.loads(text)
        if status == 200:
            return answer
        assert str(answer["error_code"]).startswith(str(status)), answer
        assert "\n" not in answer["message"]
        return Refused(answer["error_code"], answer["message"])

    def __call__(self, method, path, body=None):
        answer = self.answer(method, path, body)
        assert not isinstance(answer, Refused), answer.message
        return answer

    def get(self, path):
        return self("GET", path)

    def post(self, subject, text, **body):
        """Try to register a schema."""
        path = f"/subjects/{quote(subject, safe='')}/versions"
        return self.answer("POST", path, {"schema": text, **body})

    def register(self, subject, text, **body):
        answer = self.post(subject, text, **body)
        assert not isinstance(answer, Refused), answer.message
        return answer["id"]

    def erase(self, path):
        self("DELETE", path)
        return self("DELETE", f"{path}?permanent=true")


class Refused:
    """A refusal, which equals its error code."""

    def __init__(self, code, message):
        self.code, self.message = code, message

    def __eq__(self, code):
        return self.code == code

    def __repr__(self):
        return f"{self.code}: {self.message}"
