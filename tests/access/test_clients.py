"""Real clients, over TLS, with each mechanism and with certificates."""

import asyncio
import json
import signal
import ssl
from dataclasses import replace
from http.client import HTTPException

import aiokafka
import confluent_kafka
import kafka
import pytest
import trustme
from cryptography.hazmat.primitives import serialization as pem

import headrace
from headrace import Credentials
from headrace.connection.credentials import tls_context
from headrace_bench.harness.headrace import Headrace
from tests.support.access import ROOT, add_root, ask
from tests.support.commands import eventually, succeeds
from tests.support.tables import numbered
from tests.support.tools import run_tool

MECHANISMS = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]


class Authority:
    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self._ca, self._folder, self.file = trustme.CA(), folder, folder / "ca.pem"
        self._ca.cert_pem.write_to_path(self.file)

    def issue(self, name, host="client.example"):
        """Return a file with a key and its certificate."""
        issued = self._ca.issue_cert(host, common_name=name)
        key = pem.load_pem_private_key(issued.private_key_pem.bytes(), None)
        for_java = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
        (path := self._folder / f"{name}.pem").write_bytes(
            for_java + issued.cert_chain_pems[0].bytes()
        )
        return path

    def settings(self, auth):
        files = {"tls_cert": self.issue("broker", "127.0.0.1"), "tls_client_ca": self.file}
        return files | {"auth": auth, "super_users": "root,carrier"}


@pytest.fixture(scope="module")
def ca(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ca"))


@pytest.fixture(scope="module")
def secure(tmp_path_factory, hot_root, ca):
    add_root(folder := tmp_path_factory.mktemp("secure"))
    with Headrace(folder, hot_dir=hot_root, hot_size="16MiB", **ca.settings("sasl,mtls")) as broker:
        yield broker
        assert broker.stop() == 0
    assert "Traceback" not in broker.log


@pytest.fixture
def by_password(ca):
    return Credentials(ROOT.user, ROOT.password, ca_file=ca.file)


def values(broker, topic, credentials):
    with headrace.Consumer(broker.address, topic, follow=False, credentials=credentials) as reader:
        return [record.value for record in reader]


def confluent(address, topic, mechanism, ca_file):
    config = {"bootstrap.servers": address, "security.protocol": "sasl_ssl"}
    config |= {"sasl.username": ROOT.user, "sasl.password": ROOT.password}
    producer = confluent_kafka.Producer(
        config | {"sasl.mechanism": mechanism, "ssl.ca.location": str(ca_file)}
    )
    producer.produce(topic, b"hello")
    assert producer.flush(60) == 0


def _python_options(address, mechanism, ca_file):
    return {
        "bootstrap_servers": address,
        "security_protocol": "SASL_SSL",
        "ssl_context": ssl.create_default_context(cafile=ca_file),
        "sasl_mechanism": mechanism,
        "sasl_plain_username": ROOT.user,
        "sasl_plain_password": ROOT.password,
    }


def kafka_python(address, topic, *options):
    producer = kafka.KafkaProducer(**_python_options(address, *options))
    producer.send(topic, b"hello").get(60)
    producer.close()


def aio(address, topic, *options):
    async def send():
        async with aiokafka.AIOKafkaProducer(**_python_options(address, *options)) as producer:
            await producer.send_and_wait(topic, b"hello")

    asyncio.run(send())


@pytest.mark.parametrize("mechanism", MECHANISMS)
@pytest.mark.parametrize("client", [confluent, kafka_python, aio])
def test_each_client_logs_in_by_each_mechanism(secure, ca, by_password, topic, client, mechanism):
    client(secure.address, topic, mechanism, ca.file)
    assert values(secure, topic, by_password) == [b"hello"]


@pytest.mark.usefixtures("kafka_jars")
def test_kafkas_tools_make_a_user_who_can_then_write(secure, ca, by_password, topic, tmp_path):
    def tool(name, flag, settings, line, **options):
        trust = {"ssl.truststore.type": "PEM", "ssl.truststore.location": ca.file}
        (path := tmp_path / "client.properties").write_text(
            "".join(f"{key}={value}\n" for key, value in (trust | settings).items())
        )
        address = ("--bootstrap-server", secure.address)
        return run_tool(name, *address, flag, path, *line.split(), **options)

    carrier = {"security.protocol": "SSL", "ssl.keystore.type": "PEM"}
    carrier["ssl.keystore.location"] = ca.issue("carrier")
    adding = "--alter --entity-type users --entity-name jo --add-config SCRAM-SHA-512=[password=pw]"
    tool("ConfigCommand", "--command-config", carrier, adding)
    allowing = f"--add --allow-principal User:jo --producer --topic {topic}"
    tool("AclCommand", "--command-config", carrier, allowing)
    module = "org.apache.kafka.common.security.scram.ScramLoginModule"
    jo = {"security.protocol": "SASL_SSL", "sasl.mechanism": "SCRAM-SHA-512"}
    jo["sasl.jaas.config"] = f'{module} required username="jo" password="pw";'
    tool("ConsoleProducer", "--command-config", jo, f"--topic {topic}", text="hello\n")
    assert values(secure, topic, by_password) == [b"hello"]
    with pytest.raises(headrace.AccessDenied, match=topic):
        values(secure, topic, jo := Credentials("jo", "pw", ca_file=ca.file))
    reading = f"--add --allow-principal User:jo --operation Read --topic {topic}"
    tool("AclCommand", "--command-config", carrier, reading)
    with headrace.Consumer(secure.address, topic, idle_timeout=1, credentials=jo) as alone:
        assert [record.value for record in alone] == [b"hello"], "it needs no right to any group"


@pytest.mark.parametrize("transport", ["local", "network"])
@pytest.mark.parametrize("proof", ["password", "certificate"])
def test_tables_larger_than_the_pool_pass_whole(secure, ca, by_password, topic, proof, transport):
    by_certificate = Credentials(ca_file=ca.file, cert_file=ca.issue("carrier"))
    who, table = by_password if proof == "password" else by_certificate, numbered(1_200_000)
    with headrace.Producer(secure.address, credentials=who) as producer:
        producer.send_table(topic, table)
    options = {"batch_size": len(table), "format": "arrow", "transport": transport}
    with headrace.Stream(secure.address, topic, credentials=who, **options) as stream:
        assert list(stream) == table.to_batches()
    assert sum(map(len, values(secure, topic, who))) > table.nbytes


def test_commands_take_credentials_from_the_environment(secure, ca, topic, tmp_path, monkeypatch):
    known = {"USER": ROOT.user, "PASSWORD": ROOT.password, "CA_FILE": ca.file}
    for name, value in (known | {"BROKER": secure.address}).items():
        monkeypatch.setenv(f"HEADRACE_{name}", str(value))
    (tmp_path / "in.csv").write_text("a,b\n1,2\n")
    succeeds("load", topic, tmp_path / "in.csv")
    succeeds("export", topic, tmp_path / "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text()) == {"a": 1, "b": 2}


CLIENTS = {
    "Admin": lambda address, who: headrace.Admin(address, credentials=who).create_topic("t"),
    "Producer": lambda address, who: headrace.Producer(address, credentials=who).send("t", b""),
    "Consumer": lambda address, who: headrace.Consumer(address, "t", credentials=who),
    "Stream": lambda address, who: headrace.Stream(address, "t", batch_size=1, credentials=who),
}


@pytest.mark.parametrize("client", CLIENTS)
def test_each_way_of_failing_is_named(secure, broker, ca, tmp_path, client):
    other = Authority(tmp_path)
    unknown = other.issue("carrier")
    for server, who, message in [
        (secure, Credentials(), "wants TLS"),
        (secure, Credentials(ca_file=ca.file), "asks who you are"),
        (secure, Credentials("root", "wrong", ca_file=ca.file), "with that password"),
        (secure, Credentials(ca_file=other.file), "cannot be trusted"),
        (secure, Credentials(ca_file=ca.file, cert_file=unknown), "certificate that it trusts"),
        (secure, Credentials(ca_file=ca.file, cert_file=ca.issue("plain")), "user grant"),
        (secure, Credentials(ca_file=tmp_path / "absent"), "cannot use .*absent"),
        (broker, ROOT, "takes no passwords"),
        (broker, Credentials(tls=True), "does not answer in TLS"),
    ]:
        with pytest.raises(headrace.Error, match=message):
            CLIENTS[client](server.address, who)


def test_a_password_leaves_this_host_only_in_tls_unless_told():
    assert tls_context(ROOT, "localhost") is tls_context(ROOT, "::1") is None
    assert tls_context(ROOT, "broker.example").check_hostname
    assert tls_context(replace(ROOT, tls=False), "broker.example") is None
    assert ROOT.password not in repr(ROOT)


def test_with_certificates_alone_a_hangup_signal_renews_them(start, tmp_path):
    old = Authority(tmp_path / "ca")
    broker = start(**old.settings("mtls"))

    def topics(authority, name="carrier"):
        who = Credentials(ca_file=authority.file, cert_file=name and authority.issue(name))
        return headrace.Admin(broker.address, credentials=who).list_topics()

    assert topics(old) == []
    with pytest.raises(headrace.Error, match="certificate that it trusts"):
        topics(old, None)
    with pytest.raises((ConnectionError, HTTPException)):
        ask(broker, "GET", "/ready")
    old.file.write_text("not yet whole")
    broker.process.send_signal(signal.SIGHUP)
    eventually(lambda: "going on with the last ones" in broker.log)
    (new := Authority(tmp_path / "ca")).settings("mtls")
    broker.process.send_signal(signal.SIGHUP)
    eventually(lambda: "read the TLS files again" in broker.log)
    assert topics(new) == []
