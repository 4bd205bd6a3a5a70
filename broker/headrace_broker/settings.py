"""The broker's settings: flags, then `HEADRACE_*` variables, then the TOML file, then defaults."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from importlib import import_module
from pathlib import Path
from typing import Literal, NamedTuple

from headrace.errors import InvalidArgument, did_you_mean, importing_extra
from headrace.toml_file import read_toml
from headrace.units import GIB, KIB, MIB, format_size, parse_duration_ms, parse_size

ENV_PREFIX = "HEADRACE_"
MAX_PARTITIONS = 50_000
MIN_SEGMENT_BYTES = KIB
MAX_SEGMENT_BYTES = 2 * GIB - 1
MAX_NODE_ID = 2**31 - 1
_LISTS = ("etcd", "auth", "super_users", "allowed_hosts", "recover_brokers")
_AWS_PLACE = {  # Of two for one setting, the later wins.
    "AWS_ENDPOINT_URL": "object_endpoint",
    "AWS_ENDPOINT_URL_S3": "object_endpoint",
    "AWS_DEFAULT_REGION": "object_region",
    "AWS_REGION": "object_region",
}
_AWS_KEYS = {
    "AWS_ACCESS_KEY_ID": "object_access_key",
    "AWS_SECRET_ACCESS_KEY": "object_secret_key",
    "AWS_SESSION_TOKEN": "object_session_token",
}


class Address(NamedTuple):
    host: str
    port: int | None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`config.example.toml` explains each. Sizes are in bytes, durations in milliseconds."""

    data_dir: Path = Path("headrace-data")
    hot_dir: Path | None = None
    hot_size: int | None = None
    durability: str = "hot"
    max_unsynced: int | None = 1000
    min_free_disk: int | None = None
    host: str = "127.0.0.1"
    port: int = 9092
    http_port: int = 9480
    advertised_address: Address | None = None
    second_listener: Address | None = None
    second_advertised_address: Address | None = None
    local_socket: Path | None = None
    auth: frozenset[str] = frozenset()
    super_users: frozenset[str] = frozenset()
    allow_unauthenticated: bool = False
    turn_auth_off: bool = False
    allowed_hosts: frozenset[str] = frozenset()
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    max_request_size: int = 100 * MIB
    max_connections: int = 10_000
    max_buffered: int = 512 * MIB
    max_idle: int = 10 * 60 * 1000
    max_groups: int = 100_000
    max_group_size: int = 10_000
    max_transactional_ids: int = 100_000
    max_group_memory: int = 256 * MIB
    max_transaction_memory: int = 256 * MIB
    max_snapshots: int = 20_000
    auto_create_topics: bool = True
    num_partitions: int = 1
    retention_time: int | Literal["auto"] | None = "auto"
    retention_size: int | Literal["auto"] | None = "auto"
    retention_check_interval: int = 5000
    segment_size: int = GIB
    max_message_size: int = MIB + 12
    offset_retention: int = 7 * 24 * 60 * 60 * 1000
    group_session_timeout: int = 45_000
    group_initial_delay: int = 0
    snapshot_expiry: int = 7 * 24 * 60 * 60 * 1000
    stream_hold_time: int = 5 * 60 * 1000
    node_id: int = 0
    shards: int = 1
    etcd: tuple[str, ...] = ()
    etcd_prefix: str = "/headrace"
    etcd_ca: Path | None = None
    etcd_cert: Path | None = None
    etcd_key: Path | None = None
    etcd_user: str | None = None
    etcd_password: str | None = field(default=None, repr=False)
    recover: bool = False
    recover_brokers: tuple[int, ...] = ()
    peer_address: Address | None = None
    rack: str | None = None
    replication_factor: int | None = None
    min_insync_replicas: int | None = None
    lease_time: int = 3000
    replica_lag_time: int = 10_000
    leader_balance_interval: int | None = 30_000
    object_store: str | None = None
    object_endpoint: str | None = None
    object_region: str | None = None
    object_access_key: str | None = None
    object_secret_key: str | None = field(default=None, repr=False)
    object_session_token: str | None = field(default=None, repr=False)
    object_host_credentials: bool = False
    object_cache: int = 128 * MIB
    remote_storage: bool = False
    local_retention_time: int | None = None
    local_retention_size: int | None = None
    log_level: str = "info"
    log_format: str = "text"


def load_settings(
    flags: Mapping[str, str], environment: Mapping[str, str], config: Path | None
) -> Settings:
    """Raises `InvalidArgument`, naming the setting and where it came from."""
    values = _read_config(config) if config else {}
    values |= _read_environment(environment)
    values |= dict(_parse(key, text, source="the command line") for key, text in flags.items())
    if values.get("object_store"):
        values |= _read_aws(environment, values)
    settings = Settings(**values)  # type: ignore[arg-type]
    _check_together(settings)
    _check_objects(settings)
    return settings


def _check_together(settings: Settings) -> None:
    mutual = "mtls" in settings.auth
    if mutual and not (settings.tls_cert and settings.tls_client_ca):
        raise InvalidArgument("auth has mtls, which needs tls_cert and tls_client_ca; set both")
    if settings.tls_client_ca and not mutual:
        raise InvalidArgument('tls_client_ca would have no effect; add "mtls" to auth')
    if settings.tls_key and not settings.tls_cert:
        raise InvalidArgument("tls_key would have no effect; set tls_cert too")
    if settings.etcd_key and not settings.etcd_cert:
        raise InvalidArgument("etcd_key would have no effect; set etcd_cert too")
    if bool(settings.etcd_user) != bool(settings.etcd_password):
        raise InvalidArgument("etcd_user and etcd_password go together; set both, or neither")
    in_the_clear = not settings.etcd or any(url.startswith("http:") for url in settings.etcd)
    if (settings.etcd_ca or settings.etcd_cert) and in_the_clear:
        raise InvalidArgument("etcd_ca and etcd_cert are for TLS; give etcd as https://HOST:PORT")


def _check_objects(settings: Settings) -> None:
    if settings.object_store is None:
        if settings.remote_storage:
            raise InvalidArgument("remote_storage needs object_store; set it like s3://BUCKET")
        return
    keys = (settings.object_access_key, settings.object_secret_key)
    if settings.object_host_credentials and any(keys):
        raise InvalidArgument("object_host_credentials is in place of keys; give one or the other")
    if not (settings.object_host_credentials or all(keys)):
        raise InvalidArgument(
            "object_store needs credentials; set object_access_key and object_secret_key, or "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or object_host_credentials"
        )
    with importing_extra("object_store", extra="s3", obstore="obstore"):
        import_module("obstore")


def _read_aws(environment: Mapping[str, str], given: Mapping[str, object]) -> dict[str, object]:
    """Return what AWS's variables add. Credentials come all from them, or not at all."""
    has_keys = any(map(given.get, [*_AWS_KEYS.values(), "object_host_credentials"]))
    return dict(
        _parse(name, environment[variable], source=variable)
        for variable, name in (_AWS_PLACE if has_keys else _AWS_PLACE | _AWS_KEYS).items()
        if environment.get(variable) and not given.get(name)
    )


def _read_config(path: Path) -> dict[str, object]:
    table = read_toml(path, example='write settings like hot_size = "512MiB"')
    values = {}
    for key, value in table.items():
        if key in _LISTS and isinstance(value, list):
            value = ",".join(map(str, value))
        if isinstance(value, dict | list):
            raise InvalidArgument(
                f"{key!r} in {path} is a section or a list; write each setting as name = value, "
                "with no sections"
            )
        name, parsed = _parse(key, str(value), source=str(path))
        values[name] = path.parent / parsed if isinstance(parsed, Path) else parsed
    return values


def _read_environment(environment: Mapping[str, str]) -> dict[str, object]:
    known = {ENV_PREFIX + each.name.upper(): each.name for each in fields(Settings)}
    values = {}
    for variable, text in environment.items():
        if variable in known:
            # Kubernetes sets HEADRACE_PORT=tcp://... in every pod near a service of that name.
            if text and not text.startswith("tcp://"):
                name, values[name] = _parse(known[variable], text, source=variable)
        # Others share the prefix, so only a near miss counts as a mistake.
        elif variable.startswith(ENV_PREFIX) and (
            fix := did_you_mean(variable, known, cutoff=0.92)
        ):
            raise InvalidArgument(f"the variable {variable} is not a setting; {fix}")
    return values


def _parse(key: str, text: str, *, source: str) -> tuple[str, object]:
    name = key.strip().replace("-", "_")
    if name not in _PARSERS:
        fix = did_you_mean(name.lower(), _PARSERS) or f"the settings are {', '.join(_PARSERS)}"
        raise InvalidArgument(f"{key!r} in {source} is not a setting; {fix}")
    try:
        return name, _PARSERS[name](text.strip())
    except InvalidArgument as error:
        raise InvalidArgument(f"{name} in {source}: {error}") from None


def _text(text: str) -> str:
    if not text or "\0" in text:
        raise InvalidArgument(f"{text!r} is not a name; give one, or leave the setting out")
    return text


def _path(text: str) -> Path:
    return Path(_text(text)).expanduser()


def _address(text: str) -> Address:
    match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+))(?::([0-9]{1,5}))?", text)
    if match is None or int(match[3] or 0) > 65535:
        raise InvalidArgument(f"{text!r} is not an address; write it like broker.example:9092")
    return Address(match[1] or match[2], int(match[3]) if match[3] else None)


def _listener(text: str) -> Address:
    if (address := _address(text)).port is None:
        raise InvalidArgument(f"{text!r} has no port; write it like 0.0.0.0:29092")
    return address


def _urls(text: str) -> tuple[str, ...]:
    urls = [each.strip().rstrip("/") for each in text.split(",") if text.lower() not in ("", "off")]
    for url in urls:
        if not re.fullmatch(r"https?://(\[[0-9A-Fa-f:.]+\]|[\w.-]+):[0-9]{1,5}", url):
            shown = url.rpartition("@")[2]  # Not any password.
            raise InvalidArgument(f"{shown!r} is not an endpoint; write it like http://etcd:2379")
    return tuple(urls)


def _matching(pattern: str, form: str) -> Callable[[str], str]:
    """For what may hold a secret, and so is never shown."""

    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise InvalidArgument(f"write it {form}")
        return text

    return parse


def _integer(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise InvalidArgument(f"{text!r} is not a whole number") from None


def _boolean(text: str) -> bool:
    return _one_of("true", "false")({"1": "true", "0": "false"}.get(text, text)) == "true"


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise InvalidArgument(f"{text!r} is not a choice; use {' or '.join(choices)}")
        return text.lower()

    return parse


def _within(
    parse: Callable[[str], int], low: int, high: int = 2**62, show: Callable[[int], str] = str
) -> Callable[[str], int]:
    def check(text: str) -> int:
        value = parse(text)
        if value < low:
            raise InvalidArgument(f"{text} is too small; use at least {show(low)}")
        if value > high:
            raise InvalidArgument(f"{text} is too large; use at most {show(high)}")
        return value

    return check


def _size(low: int, high: int = 2**62) -> Callable[[str], int]:
    return _within(parse_size, low, high, format_size)


def _duration(low_ms: int) -> Callable[[str], int]:
    return _within(parse_duration_ms, low_ms, show="{}ms".format)


def _some(parse: Callable[[str], str]) -> Callable[[str], frozenset[str]]:
    return lambda text: frozenset(parse(each.strip()) for each in text.split(",") if each.strip())


def _node_ids(text: str) -> tuple[int, ...]:
    return tuple(sorted(map(_within(_integer, 0, MAX_NODE_ID), _some(str)(text))))


def _or(word: str, parse: Callable[[str], object]) -> Callable[[str], object]:
    return lambda text: None if text.lower() == word else parse(text)


def _auto_or(parse: Callable[[str], object]) -> Callable[[str], object]:
    """For a setting in which None already stands for "off"."""
    return lambda text: "auto" if text.lower() == "auto" else parse(text)


_BUCKET = _matching(r"s3://[a-z0-9][a-z0-9.-]+(/\w[\w.=-]*)*/?", "like s3://BUCKET/PREFIX")
_ENDPOINT = _matching(
    r"https?://(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_.-]+)(:[0-9]{1,5})?/?", "like https://HOST:PORT"
)
_CREDENTIAL = _matching(r"[!-~]+", "in ASCII, with no spaces")

_PARSERS: dict[str, Callable[[str], object]] = {
    "data_dir": _path,
    "hot_dir": _or("auto", _path),
    "hot_size": _or("auto", _size(4 * MIB)),
    "durability": _one_of("hot", "disk"),
    "max_unsynced": _or("off", _duration(10)),
    "min_free_disk": _or("auto", _size(0)),
    "host": _text,
    "port": _within(_integer, 0, 65535),
    "http_port": _within(_integer, 0, 65535),
    "advertised_address": _or("auto", _address),
    "second_listener": _or("off", _listener),
    "second_advertised_address": _or("auto", _address),
    "local_socket": _or("auto", _path),
    "auth": lambda text: _some(_one_of("sasl", "mtls"))("" if text.lower() == "off" else text),
    "super_users": _some(lambda name: name.removeprefix("User:")),
    "allow_unauthenticated": _boolean,
    "turn_auth_off": _boolean,
    "allowed_hosts": _some(lambda name: name if name == "*" else _address(name).host.lower()),
    "tls_cert": _or("off", _path),
    "tls_key": _or("off", _path),
    "tls_client_ca": _or("off", _path),
    "auto_create_topics": _boolean,
    "num_partitions": _within(_integer, 1, MAX_PARTITIONS),
    "retention_time": _auto_or(_or("off", _duration(1))),
    "retention_size": _auto_or(_or("off", _size(0))),
    "retention_check_interval": _duration(10),
    "segment_size": _size(MIN_SEGMENT_BYTES, MAX_SEGMENT_BYTES),
    "max_message_size": _size(KIB, GIB),
    "max_request_size": _size(KIB, GIB),
    "max_connections": _within(_integer, 1),
    "max_buffered": _size(16 * MIB),
    "max_idle": _duration(100),
    "max_groups": _within(_integer, 0),
    "max_group_size": _within(_integer, 1),
    "max_group_memory": _size(64 * KIB),
    "max_transactional_ids": _within(_integer, 0),
    "max_transaction_memory": _size(64 * KIB),
    "max_snapshots": _within(_integer, 1),
    "offset_retention": _duration(100),
    "group_session_timeout": _within(parse_duration_ms, 1000, 2**31 - 1, "{}ms".format),
    "group_initial_delay": _duration(0),
    "snapshot_expiry": _duration(100),
    "stream_hold_time": _duration(100),
    "node_id": _within(_integer, 0, MAX_NODE_ID),
    "shards": _within(_integer, 1, 256),
    "etcd": _urls,
    "etcd_prefix": lambda text: _text(text).rstrip("/"),
    "etcd_ca": _or("off", _path),
    "etcd_cert": _or("off", _path),
    "etcd_key": _or("off", _path),
    "etcd_user": _or("off", _text),
    "etcd_password": _or("off", _matching(r"[^\0\ud800-\udfff]+", "in UTF-8, or leave it out")),
    "recover": _boolean,
    "recover_brokers": _node_ids,
    "peer_address": _or("auto", _address),
    "rack": _or("off", _text),
    "replication_factor": _or("auto", _within(_integer, 1, 2**15 - 1)),
    "min_insync_replicas": _or("auto", _within(_integer, 1, 2**15 - 1)),
    "lease_time": _within(parse_duration_ms, 2000, 3_600_000, "{}ms".format),
    "replica_lag_time": _duration(500),
    "leader_balance_interval": _or("off", _duration(100)),
    "object_store": _or("off", lambda text: _BUCKET(text).rstrip("/")),
    "object_endpoint": _or("auto", lambda text: _ENDPOINT(text).rstrip("/")),
    "object_region": _or("auto", _matching(r"[A-Za-z0-9_-]+", "like us-east-1")),
    "object_access_key": _or("auto", _CREDENTIAL),
    "object_secret_key": _or("auto", _CREDENTIAL),
    "object_session_token": _or("auto", _CREDENTIAL),
    "object_host_credentials": _boolean,
    "object_cache": _size(32 * MIB),
    "remote_storage": _boolean,
    "local_retention_time": _or("off", _duration(0)),
    "local_retention_size": _or("off", _size(0)),
    "log_level": _one_of("debug", "info", "warning", "error"),
    "log_format": _one_of("text", "json"),
}
