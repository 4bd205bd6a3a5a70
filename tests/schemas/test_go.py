"""franz-go's registry client, beside a Python producer."""

import shutil
import subprocess
from pathlib import Path

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from tests.support.registry import message_class, proto, url_of


@pytest.mark.more_clients
@pytest.mark.timeout(600)
def test_go_manages_subjects_and_reads_pythons_protobuf(pytestconfig, broker, topic, tmp_path):
    if pytestconfig.option.markexpr != "more_clients":
        pytest.skip("this is for `make compat`")
    file = f"geo/{topic}.proto"
    text = proto("message Click { repeated Place at = 1; }", file)
    kind = message_class("Click", text, {file: proto("message Place {}")})
    with SchemaRegistryClient({"url": url_of(broker)}) as client:
        ProtobufSerializer(kind, client)(kind(), SerializationContext(topic, MessageField.VALUE))
    folder = shutil.copytree(Path(__file__).with_name("go"), tmp_path / "go")
    command = ["go", "run", "-mod=mod", ".", url_of(broker), topic]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "repeated .Place at = 1;" in result.stdout
