"""An authority from plain `openssl req -x509` is trusted on every Python."""

import shutil
import socket
import ssl
import subprocess

import pytest

import headrace
from headrace_broker.metadata.stores.etcd import etcd_tls
from headrace_broker.settings import load_settings
from tests.support.tables import numbered


def openssl(folder, command):
    subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)


@pytest.fixture
def secure(tmp_path, start, monkeypatch):
    """A broker with such an authority's certificate. Contexts here start as Python 3.13's do."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for name in ("ca", "other"):
        openssl(tmp_path, f"req -x509 {key} -keyout {name}.key -out {name}.pem -subj /CN={name}")
    openssl(tmp_path, f"req {key} -keyout broker.key -out broker.csr -subj /CN=broker")
    (tmp_path / "names").write_text("subjectAltName=IP:127.0.0.1")
    signer = "-CA ca.pem -CAkey ca.key -set_serial 1"
    openssl(tmp_path, f"x509 -req -in broker.csr {signer} -extfile names -out broker.pem")
    create = ssl.create_default_context

    def create_strict(*arguments, **options):
        context = create(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
        return context

    monkeypatch.setattr(ssl, "create_default_context", create_strict)
    return start(tls_cert=tmp_path / "broker.pem", tls_key=tmp_path / "broker.key")


def test_clients_and_etcds_context_trust_an_authority_with_no_key_usage(secure, tmp_path):
    credentials = headrace.Credentials(ca_file=tmp_path / "ca.pem")
    with headrace.Producer(secure.address, credentials=credentials) as producer:
        producer.send_table("t", numbered(3))
    assert headrace.read_table(secure.address, "t", credentials=credentials) == numbered(3)

    flags = {"etcd": f"https://{secure.address}", "etcd_ca": str(credentials.ca_file)}
    context = etcd_tls(load_settings(flags, {}, None))
    with context.wrap_socket(socket.socket(), server_hostname="127.0.0.1") as connection:
        connection.connect(("127.0.0.1", secure.http_port))
        assert connection.getpeercert()["subject"] == ((("commonName", "broker"),),)


def test_another_authority_is_refused_without_advice_to_set_what_is_set(secure, tmp_path):
    credentials = headrace.Credentials(ca_file=tmp_path / "other.pem")
    with pytest.raises(headrace.AccessDenied, match=r"check that the authority in .*other\.pem"):
        headrace.Admin(secure.address, credentials=credentials).list_topics()
