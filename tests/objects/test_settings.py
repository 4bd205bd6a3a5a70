"""What the broker and a topic may be told of the object tier."""

import sys

import pytest

from headrace import InvalidArgument
from headrace.errors import MissingExtra
from headrace_broker import settings
from headrace_broker.errors import ApiError
from headrace_broker.metadata import topic_config
from headrace_broker.settings import load_settings

STORE = {"object_store": "s3://bucket/prefix"}
KEYS = {"object_access_key": "given", "object_secret_key": "hush"}
AWS = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "hush", "AWS_SESSION_TOKEN": "hush"}


def test_credentials_come_all_from_the_settings_or_all_from_the_variables():
    found = load_settings(STORE, AWS | {"AWS_ENDPOINT_URL": "http://127.0.0.1:1/"}, None)
    assert (found.object_access_key, found.object_session_token) == ("id", "hush")
    assert found.object_endpoint == "http://127.0.0.1:1"
    assert "hush" not in repr(found)
    found = load_settings(STORE | KEYS, AWS, None)
    assert (found.object_access_key, found.object_session_token) == ("given", None)
    assert load_settings({}, AWS, None) == settings.Settings()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (STORE, "needs credentials"),
        (STORE | {"object_secret_key": "hush"}, "needs credentials"),
        (STORE | KEYS | {"object_host_credentials": "true"}, "one or the other"),
        (STORE | KEYS | {"object_secret_key": "hush too"}, "with no spaces"),
        (STORE | KEYS | {"object_endpoint": "https://me:hush@host"}, "like https://HOST:PORT"),
        (KEYS | {"object_store": "s3://me:hush@bucket"}, "like s3://BUCKET/PREFIX"),
        (KEYS | {"object_store": "s3://bucket/a/../b"}, "like s3://BUCKET/PREFIX"),
        ({"remote_storage": "true"}, "needs object_store"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is(flags, message):
    with pytest.raises(InvalidArgument, match=message) as caught:
        load_settings(flags, {}, None)
    assert "hush" not in str(caught.value)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(MissingExtra, match="`s3` extra"):
        load_settings(STORE | KEYS, {}, None)


@pytest.mark.parametrize(
    "config",
    [
        {"cleanup.policy": "compact,delete"},
        {"retention.ms": "5", "local.retention.ms": "6"},
        {"retention.bytes": "5", "local.retention.bytes": "-1"},
        {"local.retention.ms": "-3"},
    ],
)
def test_a_topic_is_refused_what_kafka_refuses(config):
    with pytest.raises(ApiError, match=r"compacted|local\.retention"):
        topic_config.checked({"remote.storage.enable": "true"} | config)


def test_the_brokers_default_passes_over_compacted_topics():
    flags = STORE | KEYS | {"remote_storage": "true", "local_retention_time": "1h"}
    defaults = topic_config.defaults(load_settings(flags, {}, None))
    config = topic_config.log_config(defaults)
    assert (config.is_remote, config.local_retention_ms) == (True, 3_600_000)
    assert not topic_config.log_config(defaults | {"cleanup.policy": "compact"}).is_remote
