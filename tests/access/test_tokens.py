"""Bearer tokens, on every listener."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from joserfc.jwk import OctKey, RSAKey

import headrace
from headrace_bench.harness.wire import WireConnection
from headrace_broker.errors import Code
from tests.support.access import ask
from tests.support.apis import Api, create_topic
from tests.support.commands import eventually
from tests.support.issuer import issuing
from tests.support.tables import numbered
from tests.support.tools import run_tool


@pytest.fixture
def issuer():
    with issuing() as issuer:
        yield issuer


@pytest.fixture
def broker(start, issuer):
    yield (broker := start(auth="oauth", super_users="root", **issuer.settings))
    assert "Traceback" not in broker.log


def show(wire, token):
    assert not wire.call(Api.SaslHandshake, 1, mechanism="OAUTHBEARER").error_code
    return wire.call(Api.SaslAuthenticate, 2, auth_bytes=f"n,,\1auth=Bearer {token}\1\1".encode())


def status(broker, token, path="/api/v1/broker"):
    return ask(broker, "GET", path, headers={"Authorization": f"Bearer {token}"})[0]


def test_only_a_current_token_of_the_issuer_for_this_audience_is_taken(broker, issuer):
    head, claims, _ = (good := issuer.token(aud=["other", "headrace"])).split(".")
    bad = [
        issuer.token(iss="https://other.example"),
        issuer.token(aud="headrace-2"),
        issuer.token(aud=None),
        issuer.token(lasts_s=-1),
        issuer.token(exp=None),
        issuer.token(exp="never"),
        issuer.token(nbf=int(time.time()) + 300),
        issuer.token(None),
        issuer.token(key=RSAKey.generate_key(2048)),
        issuer.token(alg="HS256", key=OctKey.import_key(issuer.key.as_dict()["n"])),
        f"eyJhbGciOiJub25lIn0.{claims}.",
        f"{head}.{claims}",
        "W10.W10.W10",
        "x",
    ]

    def verdicts(token):
        with WireConnection(broker.address) as wire:
            return show(wire, token).error_code, status(broker, token)

    assert verdicts(good) == (0, 200)
    assert status(broker, good, "/registry/subjects") == 200
    assert status(broker, issuer.token("ada")) == 403
    with ThreadPoolExecutor(len(bad)) as pool:
        assert list(pool.map(verdicts, bad)) == [(Code.SASL_AUTHENTICATION_FAILED, 401)] * len(bad)


def test_keys_rotate_and_an_outage_is_no_refusal(broker, issuer):
    assert status(broker, old := issuer.token()) == 200
    issuer.rotate()
    issuer.is_up = False
    assert (status(broker, old), status(broker, issuer.token())) == (200, 503)
    issuer.is_up, fetches = True, issuer.fetches
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: status(broker, issuer.token()), range(8))) == {200}
    assert issuer.fetches == fetches + 1
    assert status(broker, old) == 401


def test_a_session_ends_with_its_token_unless_the_same_user_renews_it(broker, issuer):
    assert status(broker, issuer.token()) == 200
    with (
        WireConnection(broker.address) as idle,
        WireConnection(broker.address) as renewing,
        WireConnection(broker.address) as changing,
    ):
        token = issuer.token(lasts_s=4)
        for wire in (idle, renewing, changing):
            assert 0 < show(wire, token).session_lifetime.total_seconds() <= 4
        assert show(changing, issuer.token("ada")).error_code == Code.SASL_AUTHENTICATION_FAILED
        eventually(lambda: status(broker, token) == 401)
        assert not show(renewing, issuer.token()).error_code
        assert not create_topic(renewing, "t").error_code
        with pytest.raises(ConnectionError):
            create_topic(idle, "u")


def test_headraces_own_clients_outlast_their_tokens(broker, issuer):
    given = {"credentials": headrace.Credentials(token=lambda: issuer.token(lasts_s=4))}
    admin, first = headrace.Admin(broker.address, **given), issuer.token(lasts_s=5)
    admin.create_topic("t")
    with (
        headrace.Producer(broker.address, **given) as producer,
        headrace.Stream(
            broker.address, "t", batch_size=10, follow=True, transport="local", **given
        ) as stream,
    ):
        batches = iter(stream)
        for start in (0, 10):
            producer.send_table("t", numbered(10, start))
            producer.flush()
            assert next(batches)["id"][0] == start
            eventually(lambda: status(broker, first) == 401)
    admin.delete_topic("t")
    with pytest.raises(headrace.AccessDenied, match="expired"):
        headrace.read_table(broker.address, "t", credentials=headrace.Credentials(token=first))
    with pytest.raises(headrace.AccessDenied, match="HEADRACE_TOKEN"):
        headrace.read_table(broker.address, "t")


def test_a_consumer_whose_token_expires_is_told(broker, issuer):
    token = issuer.token()
    given = {"credentials": headrace.Credentials(token=lambda: token)}
    headrace.Admin(broker.address, **given).create_topic("t")
    token = issuer.token(lasts_s=5)
    with (
        headrace.Consumer(broker.address, "t", **given) as consumer,
        pytest.raises(headrace.AccessDenied, match="expired"),
    ):
        consumer.poll(60)


@pytest.mark.usefixtures("kafka_jars")
def test_javas_client_logs_in(broker, issuer, tmp_path, monkeypatch):
    (token := tmp_path / "token").write_text(issuer.token())
    oauth = "org.apache.kafka.common.security.oauthbearer"
    (config := tmp_path / "client.properties").write_text(
        "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=OAUTHBEARER\n"
        f"sasl.jaas.config={oauth}.OAuthBearerLoginModule required;\n"
        f"sasl.login.callback.handler.class={oauth}.OAuthBearerLoginCallbackHandler\n"
        f"sasl.oauthbearer.token.endpoint.url={token.as_uri()}\n"
    )
    allowed = f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={token.as_uri()}"
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", allowed)
    at = ("--bootstrap-server", broker.address, "--command-config", str(config))
    assert "Created topic t" in run_tool("TopicCommand", *at, "--create", "--topic", "t")
