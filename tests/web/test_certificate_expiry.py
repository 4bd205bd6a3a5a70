"""The metric behind the alert for a certificate near its expiry."""

import signal
import ssl
from datetime import UTC, datetime, timedelta
from urllib.request import urlopen

import trustme
from prometheus_client.parser import text_string_to_metric_families

from tests.support.commands import eventually
from tests.web.test_monitoring import value


def test_the_expiry_is_that_of_the_certificate_in_use(start, tmp_path):
    authority, context, path = trustme.CA(), ssl.create_default_context(), tmp_path / "broker.pem"
    authority.configure_trust(context)

    def issue(days):
        expiry = datetime.now(UTC).replace(microsecond=0) + timedelta(days=days)
        issued = authority.issue_cert("127.0.0.1", not_after=expiry)
        issued.private_key_and_cert_chain_pem.write_to_path(path)
        return expiry.timestamp()

    def reported():
        with urlopen(f"https://127.0.0.1:{broker.http_port}/metrics", context=context) as answer:
            families = text_string_to_metric_families(answer.read().decode())
        return value(families, "certificate_expiry_timestamp_seconds", setting="tls_cert")

    first = issue(days=3)
    broker = start(tls_cert=path)
    renewed = issue(days=90)
    assert reported() == first  # A new file that has not been read must not silence the alert.
    broker.process.send_signal(signal.SIGHUP)
    eventually(lambda: reported() == renewed)
