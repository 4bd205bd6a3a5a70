"""The broker's settings, and how they are loaded and validated.

In order of precedence, they come from flags, `HEADRACE_*` variables, the TOML file and defaults.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import urlsplit

from msgspec import Meta

from headrace.config import Auto, Duration, Off, Rule, Size, convert_settings, parse_name, read_toml
from headrace.connection.credentials import is_loopback
from headrace.errors import InvalidArgument, did_you_mean, importing_extra
from headrace.units import GIB, KIB, MIB

ENV_PREFIX = "HEADRACE_"
MAX_PARTITIONS = 50_000
MIN_SEGMENT_BYTES = KIB
MAX_SEGMENT_BYTES = 2 * GIB - 1
MAX_NODE_ID = 2**31 - 1
_WEEK_MS = 7 * 24 * 60 * 60 * 1000
_AWS_PLACE = {  # Where two variables give one setting, the later wins.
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
    """A host, and a port if one was given."""

    host: str
    port: int | None


def _address(text: str) -> Address:
    match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+))(?::([0-9]{1,5}))?", text)
    if match is None or int(match[3] or 0) > 65535:
        raise InvalidArgument(f"{text!r} is not an address; write it like broker.example:9092")
    return Address(match[1] or match[2], int(match[3]) if match[3] else None)


def _listener(text: str) -> Address:
    if (address := _address(text)).port is None:
        raise InvalidArgument(f"{text!r} has no port; write it like 0.0.0.0:29092")
    return address


def _etcd_url(text: str) -> str:
    if not re.fullmatch(_URL + _PORT, url := text.rstrip("/")):
        shown = url.rpartition("@")[2]  # Keep any password out of the message.
        raise InvalidArgument(f"{shown!r} is not an endpoint; write it like http://etcd:2379")
    return url


def _jwks_url(text: str) -> str:
    url = urlsplit(text) if re.match(_URL, text) else None
    if not (url and (url.scheme == "https" or is_loopback(url.hostname or ""))):
        raise InvalidArgument(
            "write it like https://issuer.example/jwks; http is only for loopback"
        )
    return text


def _secret(pattern: str, form: str, *, strip: str = "") -> Rule:
    """Return a validation rule for text that may hold a secret, which errors never show."""
    matches = partial(re.fullmatch, pattern)
    return Rule(form, parse=lambda text: text.rstrip(strip), check=matches, secret=True)


_URL = r"https?://(\[[0-9A-Fa-f:.]+\]|[\w.-]+)"
_PORT = ":[0-9]{1,5}"
_BUCKET = r"s3://[a-z0-9][a-z0-9.-]+(/\w[\w.=-]*)*"
_Address = Annotated[Address, Rule(parse=_address)]
_NodeId = Annotated[int, Meta(le=MAX_NODE_ID)]
_Host = Annotated[str, Rule(parse=lambda text: _address(text).host.lower(), words={"*": "*"})]
_User = Annotated[str, Rule(parse=lambda name: name.removeprefix("User:"))]
_Auth = Annotated[frozenset[Literal["sasl", "mtls", "oauth"]], Rule(words={"off": frozenset()})]
_AutoOrOff = Annotated[Literal["auto"] | None, Rule(words={"auto": "auto", "off": None})]
_Urls = Annotated[
    tuple[Annotated[str, Rule(parse=_etcd_url)], ...],
    Rule("an endpoint; write it like http://etcd:2379", check=len, words={"": (), "off": ()}),
]
_Prefix = Annotated[str, Rule(parse=lambda text: parse_name(text).rstrip("/"))]
_Password = Annotated[str, _secret(r"[^\0\ud800-\udfff]+", "in UTF-8, or leave it out")]
_Bucket = Annotated[str, _secret(_BUCKET, "like s3://BUCKET/PREFIX", strip="/")]
_Endpoint = Annotated[str, _secret(f"(?a){_URL}({_PORT})?", "like https://HOST:PORT", strip="/")]
_Credential = Annotated[str, _secret(r"[!-~]+", "in ASCII, with no spaces")]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The broker's settings, which `config.example.toml` explains.

    Sizes are in bytes, and durations in milliseconds.
    """

    data_dir: Path = Path("headrace-data")
    other_data_dirs: tuple[Path, ...] = ()
    hot_dir: Path | Auto = None
    hot_size: Annotated[Size, Meta(ge=4 * MIB)] | Auto = None
    decode_cache: Size | Auto = None
    durability: Literal["hot", "disk"] = "hot"
    max_unsynced: Annotated[Duration, Meta(ge=10)] | Off = 1000
    min_free_disk: Size | Auto = None
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(le=65535)] = 9092
    http_port: Annotated[int, Meta(le=65535)] = 9480
    advertised_address: _Address | Auto = None
    second_listener: Annotated[Address, Rule(parse=_listener)] | Off = None
    second_advertised_address: _Address | Auto = None
    local_socket: Path | Auto = None
    auth: _Auth = frozenset()
    super_users: frozenset[_User] = frozenset()
    oauth_issuer: str | Off = None
    oauth_audience: str | Off = None
    oauth_jwks: Annotated[str, Rule(parse=_jwks_url)] | Off = None
    oauth_ca: Path | Off = None
    oauth_user_claim: str = "sub"
    audit_log: Path | _AutoOrOff = "auto"
    allow_unauthenticated: bool = False
    turn_auth_off: bool = False
    allowed_hosts: frozenset[_Host] = frozenset()
    tls_cert: Path | Off = None
    tls_key: Path | Off = None
    tls_client_ca: Path | Off = None
    max_request_size: Annotated[Size, Meta(ge=KIB, le=GIB)] = 100 * MIB
    max_connections: Annotated[int, Meta(ge=1)] = 10_000
    max_buffered: Annotated[Size, Meta(ge=16 * MIB)] = 512 * MIB
    max_idle: Annotated[Duration, Meta(ge=100)] = 10 * 60 * 1000
    max_groups: int = 100_000
    max_group_size: Annotated[int, Meta(ge=1)] = 10_000
    max_transactional_ids: int = 100_000
    max_group_memory: Annotated[Size, Meta(ge=64 * KIB)] = 256 * MIB
    max_transaction_memory: Annotated[Size, Meta(ge=64 * KIB)] = 256 * MIB
    max_registry_size: Annotated[Size, Meta(ge=KIB)] = 32 * MIB
    max_snapshots: Annotated[int, Meta(ge=1)] = 20_000
    auto_create_topics: bool = True
    num_partitions: Annotated[int, Meta(ge=1, le=MAX_PARTITIONS)] = 1
    retention_time: Annotated[Duration, Meta(ge=1)] | _AutoOrOff = "auto"
    retention_size: Size | _AutoOrOff = "auto"
    retention_check_interval: Annotated[Duration, Meta(ge=10)] = 5000
    segment_size: Annotated[Size, Meta(ge=MIN_SEGMENT_BYTES, le=MAX_SEGMENT_BYTES)] = GIB
    max_message_size: Annotated[Size, Meta(ge=KIB, le=GIB)] = MIB + 12
    offset_retention: Annotated[Duration, Meta(ge=100)] = _WEEK_MS
    group_session_timeout: Annotated[Duration, Meta(ge=1000, le=2**31 - 1)] = 45_000
    group_min_session_timeout: Annotated[Duration, Meta(ge=1)] = 6000
    group_max_session_timeout: Annotated[Duration, Meta(ge=1)] = 30 * 60 * 1000
    group_initial_delay: Duration = 0
    producer_id_expiry: Annotated[Duration, Meta(ge=1000)] = _WEEK_MS // 7
    transactional_id_expiry: Annotated[Duration, Meta(ge=1000)] = _WEEK_MS
    snapshot_expiry: Annotated[Duration, Meta(ge=100)] = _WEEK_MS
    stream_hold_time: Annotated[Duration, Meta(ge=100)] = 5 * 60 * 1000
    node_id: _NodeId = 0
    shards: Annotated[int, Meta(ge=1, le=256)] = 1
    etcd: _Urls = ()
    etcd_prefix: _Prefix = "/headrace"
    etcd_ca: Path | Off = None
    etcd_cert: Path | Off = None
    etcd_key: Path | Off = None
    etcd_user: str | Off = None
    etcd_password: _Password | Off = field(default=None, repr=False)
    recover: bool = False
    recover_brokers: Annotated[tuple[_NodeId, ...], Rule(parse=lambda ids: sorted(set(ids)))] = ()
    peer_address: _Address | Auto = None
    rack: str | Off = None
    replication_factor: Annotated[int, Meta(ge=1, le=2**15 - 1)] | Auto = None
    min_insync_replicas: Annotated[int, Meta(ge=1, le=2**15 - 1)] | Auto = None
    move_rate: Annotated[Size, Meta(ge=KIB)] | Off = 64 * MIB
    lease_time: Annotated[Duration, Meta(ge=2000, le=3_600_000)] = 3000
    replica_lag_time: Annotated[Duration, Meta(ge=500)] = 10_000
    leader_balance_interval: Annotated[Duration, Meta(ge=100)] | Off = 30_000
    object_store: _Bucket | Off = None
    object_endpoint: _Endpoint | Auto = None
    object_region: Annotated[str, _secret(r"[A-Za-z0-9_-]+", "like us-east-1")] | Auto = None
    object_access_key: _Credential | Auto = None
    object_secret_key: _Credential | Auto = field(default=None, repr=False)
    object_session_token: _Credential | Auto = field(default=None, repr=False)
    object_host_credentials: bool = False
    object_cache: Annotated[Size, Meta(ge=32 * MIB)] = 128 * MIB
    remote_storage: bool = False
    local_retention_time: Duration | Off = None
    local_retention_size: Size | Off = None
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["text", "json"] = "text"

    @property
    def data_dirs(self) -> tuple[Path, ...]:
        return (self.data_dir, *self.other_data_dirs)


def load_settings(
    flags: Mapping[str, object], environment: Mapping[str, str], config: Path | None
) -> Settings:
    """Merge and validate the settings. `InvalidArgument` names a bad one and its source."""
    values = _read_config(config) if config else {}
    overrides = _read_environment(environment)
    overrides |= convert_settings(_split_data_dir(flags), Settings, source="the command line")
    if "data_dir" in overrides:  # It replaces all of the file's folders.
        values.pop("other_data_dirs", None)
    values |= overrides
    if values.get("object_store"):
        values |= _read_aws(environment, values)
    settings = Settings(**values)
    _check_together(settings)
    _check_oauth(settings)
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
    if settings.group_min_session_timeout > settings.group_max_session_timeout:
        raise InvalidArgument("group_min_session_timeout is over group_max_session_timeout")
    if settings.etcd_key and not settings.etcd_cert:
        raise InvalidArgument("etcd_key would have no effect; set etcd_cert too")
    if bool(settings.etcd_user) != bool(settings.etcd_password):
        raise InvalidArgument("etcd_user and etcd_password go together; set both, or neither")
    in_the_clear = not settings.etcd or any(url.startswith("http:") for url in settings.etcd)
    if (settings.etcd_ca or settings.etcd_cert) and in_the_clear:
        raise InvalidArgument("etcd_ca and etcd_cert are for TLS; give etcd as https://HOST:PORT")


def _check_oauth(settings: Settings) -> None:
    given = (settings.oauth_issuer, settings.oauth_audience, settings.oauth_jwks)
    if "oauth" not in settings.auth:
        if any(given) or settings.oauth_ca:
            raise InvalidArgument('the oauth_ settings would have no effect; add "oauth" to auth')
    elif not all(given):
        raise InvalidArgument("auth has oauth; set oauth_issuer, oauth_audience and oauth_jwks")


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


def _read_aws(environment: Mapping[str, str], given: Mapping[str, object]) -> dict[str, Any]:
    """Return the settings that `AWS_*` variables add.

    Credentials are never mixed: if Headrace's own settings give any, AWS's are all ignored.
    """
    has_keys = any(map(given.get, [*_AWS_KEYS.values(), "object_host_credentials"]))
    values: dict[str, Any] = {}
    for variable, name in (_AWS_PLACE if has_keys else _AWS_PLACE | _AWS_KEYS).items():
        if environment.get(variable) and not given.get(name):
            values |= convert_settings({name: environment[variable]}, Settings, source=variable)
    return values


def _read_config(path: Path) -> dict[str, Any]:
    table = read_toml(path, example='write settings like hot_size = "512MiB"')
    values = convert_settings(_split_data_dir(table), Settings, source=str(path))
    if "other_data_dirs" in values:
        values["other_data_dirs"] = tuple(map(path.parent.joinpath, values["other_data_dirs"]))
    return {k: path.parent / v if isinstance(v, Path) else v for k, v in values.items()}


def _split_data_dir(given: Mapping[str, object]) -> Mapping[str, object]:
    """If `data_dir` is a list, move all but its first item to `other_data_dirs`."""
    match given.get("data_dir"):
        case []:
            raise InvalidArgument("data_dir is an empty list; give at least one folder")
        case [first]:
            return {**given, "data_dir": first}
        case [first, *others]:
            if given.get("other_data_dirs"):
                raise InvalidArgument("data_dir is a list already; leave other_data_dirs out")
            return {**given, "data_dir": first, "other_data_dirs": others}
    return given


def _read_environment(environment: Mapping[str, str]) -> dict[str, Any]:
    known = {ENV_PREFIX + each.name.upper(): each.name for each in fields(Settings)}
    values: dict[str, Any] = {}
    for variable, text in environment.items():
        if variable in known:
            # Kubernetes sets HEADRACE_PORT=tcp://... in every pod near a service of that name.
            if text and not text.startswith("tcp://"):
                values |= convert_settings({known[variable]: text}, Settings, source=variable)
        # Other programs share the prefix, so only a near miss counts as a mistake.
        elif variable.startswith(ENV_PREFIX) and (
            fix := did_you_mean(variable, known, cutoff=0.92)
        ):
            raise InvalidArgument(f"the variable {variable} is not a setting; {fix}")
    return values
