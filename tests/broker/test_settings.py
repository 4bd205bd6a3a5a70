import re
from dataclasses import fields, replace
from pathlib import Path

import pytest

from headrace import InvalidArgument
from headrace_broker.settings import Address, Settings, load_settings

EXAMPLE = Path(__file__).parents[2] / "config.example.toml"


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "headrace.toml").write_bytes(text.encode(encoding))
        return tmp_path / "headrace.toml"

    return write


def test_the_example_lists_every_setting_with_its_default():
    assert re.findall(r"^(\w+) = ", EXAMPLE.read_text(), re.M) == [f.name for f in fields(Settings)]
    defaults = replace(Settings(), data_dir=EXAMPLE.parent / Settings.data_dir)
    assert load_settings({}, {}, EXAMPLE) == defaults


def test_flags_beat_variables_which_beat_the_file(config):
    path = config('port = 1\nhttp_port = 1\nhot_size = "1GB"')
    variables = {"HEADRACE_PORT": "2", "HEADRACE_HTTP_PORT": "2"}
    settings = load_settings({"port": "3"}, variables, path)
    assert (settings.port, settings.http_port, settings.hot_size) == (3, 2, 10**9)


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("retention_time", "OFF", None),
        ("retention_time", "Auto", "auto"),
        ("retention_time", "2h", 7_200_000),
        ("durability", "DISK", "disk"),
        ("recover", "1", True),
        ("auth", "off", frozenset()),
        ("super_users", "User:ann, off,", frozenset({"ann", "off"})),
        ("allowed_hosts", "*, A.example:1", frozenset({"*", "a.example"})),
        ("recover_brokers", "10,2,10", (2, 10)),
        ("etcd", "http://a:1/, http://b:2", ("http://a:1", "http://b:2")),
        ("peer_address", "[::1]:9", Address("::1", 9)),
    ],
)
def test_a_flag_a_variable_and_the_file_read_text_alike(config, name, text, value):
    for settings in (
        load_settings({name: text}, {}, None),
        load_settings({}, {f"HEADRACE_{name.upper()}": text}, None),
        load_settings({}, {}, config(f'{name} = "{text}"')),
    ):
        found = getattr(settings, name)
        assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(config, encoding):
    assert load_settings({}, {}, config("# café\r\nport = 7\r\n", encoding)).port == 7


def test_variables_that_belong_to_others_are_ignored():
    variables = {
        "HEADRACE_PORT": "tcp://10.0.0.1:9092",
        "HEADRACE_BROKER": "x",
        "HEADRACE_SERVICE_HOST": "y",
    }
    assert load_settings({}, variables, None) == Settings()


def test_a_misspelt_variable_is_refused():
    with pytest.raises(InvalidArgument, match="did you mean 'HEADRACE_DURABILITY'"):
        load_settings({}, {"HEADRACE_DURABILTY": "disk"}, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('durabilty = "disk"', "did you mean 'durability'"),
        ("[broker]\nport = 1", "with no sections"),
        ("hot_size = 512MiB", "not valid TOML.*line 1"),
        ("port = 70000", "port in .*headrace.toml: 70000 is too large"),
        ("max_unsynced = 5", "write it like 500ms"),
        ('auto_create_topics = "maybe"', "use true or false"),
        ('log_format = "xml"', "'xml' is not a choice; use text or json"),
        ('hot_size = "1MiB"', "1MiB is too small; use at least 4 MiB"),
        ('lease_time = "2h"', "2h is too large; use at most 3600000ms"),
        ("max_groups = -1", "-1 is too small; use at least 0"),
        ("recover_brokers = [1, -1]", "-1 is too small"),
        ("port = [1]", "is a section or a list"),
        ('data_dir = "~no-such-user/data"', "is in no user's home"),
        ('etcd = ","', "',' is not an endpoint"),
        ('etcd = "http://me:hush@etcd"', ": 'etcd' is not an endpoint"),
        ('etcd_password = "hush\\u0000"', ": write it in UTF-8, or leave it out$"),
    ],
)
def test_a_mistake_in_the_file_is_named(config, text, message):
    with pytest.raises(InvalidArgument, match=message):
        load_settings({}, {}, config(text))
