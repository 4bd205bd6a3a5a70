"""A real etcd with authentication on, and the refusals of etcd's that an operator must mend."""

import shutil
import subprocess
from contextlib import AsyncExitStack, ExitStack, aclosing, suppress

import pytest
import trustme

from headrace.errors import InvalidArgument
from headrace_bench.harness.etcd import Etcd, MutualTls
from headrace_broker.metadata.stores import etcd_gateway
from headrace_broker.metadata.stores.etcd import etcd_tls, open_etcd
from headrace_broker.metadata.stores.store import Compacted, Put, StoreEntry, StoreUnavailable
from headrace_broker.settings import load_settings
from tests.support.commands import eventually
from tests.support.etcd import LOGIN, call, log_in, turn_auth_on


@pytest.fixture
def start_etcd(tmp_path):
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, tmp_path)
        yield lambda *options, **more: stack.enter_context(
            Etcd(tmp_path, options=["--bcrypt-cost=4", *options], **more)
        )


@pytest.fixture
async def connect():
    async with AsyncExitStack() as stack:

        def connect(etcd, **settings):
            flags = {name: str(value) for name, value in settings.items()}
            store = open_etcd(load_settings({"etcd": etcd.url} | flags, {}, None))
            stack.push_async_callback(store.close)
            return store

        yield connect


async def put(store, key, value=b"", lease=0):
    return await store.commit({}, [Put(key, value, lease)])


def wait_until_tokens_expire(etcd):
    token = log_in(etcd, "root")
    if token.count(".") == 1:  # Using a simple token would prolong it.
        etcd.wait_for(lambda: f'"token":"{token}"' in etcd.log, "expire a token")
    else:
        eventually(lambda: "error" in call(etcd, "auth/role/list", token, check=False))


@pytest.mark.parametrize("kind", ["simple", "jwt"])
async def test_a_role_on_the_prefix_is_enough_and_tokens_are_renewed(
    start_etcd, connect, tmp_path, kind
):
    key = tmp_path / "key.pem"
    subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
    jwt = f"--auth-token=jwt,priv-key={key},sign-method=RS256,ttl=2s"
    etcd = start_etcd(jwt if kind == "jwt" else "--auth-token-ttl=2")
    store = connect(etcd, **LOGIN)
    first = await put(store, "a")  # Authentication is still off.
    turn_auth_on(etcd)
    lease = await store.grant(60)
    async with aclosing(store.watch("", after=first)) as watch:
        assert await put(store, "b", lease=lease) == first + 1
        assert await anext(watch) == [StoreEntry("b", b"", first + 1)]
        wait_until_tokens_expire(etcd)
        assert await store.renew(lease)
        assert await put(store, "c") == first + 2
        assert await anext(watch) == [StoreEntry("c", b"", first + 2)]
    call(etcd, "auth/role/add", log_in(etcd, "root"), name="other")  # Outdates every JWT.
    await store.revoke(lease)
    etcd.restart()  # Forgets every simple token.
    async with aclosing(store.watch("", after=first + 2)) as watch:
        assert await anext(watch) == [StoreEntry("b", None, first + 3)]
    assert [entry.key for entry in (await store.list("")).entries] == ["a", "c"]


async def test_a_watch_notices_a_restored_etcd_that_never_issued_its_token(
    start_etcd, connect, tmp_path, monkeypatch
):
    etcd = start_etcd()
    turn_auth_on(etcd)
    shutil.copytree(tmp_path / "data", tmp_path / "backup")
    for _ in range(10):
        revision = await put(store := connect(etcd, **LOGIN), "a")
    etcd.kill()
    shutil.rmtree(tmp_path / "data")
    (tmp_path / "backup").rename(tmp_path / "data")
    etcd.restart()
    with monkeypatch.context() as patch, suppress(StoreUnavailable):
        patch.setattr(etcd_gateway, "_TIMEOUT_S", 0.5)
        await store.get("a")
    with pytest.raises(Compacted, match="gone back"):
        await anext(store.watch("", after=revision))


async def test_a_missing_user_a_wrong_password_and_a_missing_right_are_named(start_etcd, connect):
    etcd = start_etcd()
    turn_auth_on(etcd)
    mistakes = {
        "authentication on; set etcd_user": {},
        "check etcd_user and etcd_password": LOGIN | {"etcd_password": "wrong"},
        "role with readwrite": LOGIN | {"etcd_prefix": "/elsewhere"},
    }
    for cause, settings in mistakes.items():
        store = connect(etcd, **settings)
        for attempt in (store.list(""), put(store, "a"), anext(store.watch("", after=1))):
            with pytest.raises(StoreUnavailable, match=cause):
                await attempt


async def test_a_spent_quota_is_named_and_reads_go_on(start_etcd, connect):
    store = connect(start_etcd("--quota-backend-bytes=400000"))
    await put(store, "a")
    with pytest.raises(StoreUnavailable, match=r"quota is spent.*alarm disarm"):
        await put(store, "large", bytes(500_000))
    with pytest.raises(StoreUnavailable, match="quota is spent"):
        await store.grant(10)
    assert await store.get("a")


async def test_a_gateway_that_is_off_is_named(start_etcd, connect):
    store = connect(start_etcd("--enable-grpc-gateway=false"))
    with pytest.raises(StoreUnavailable, match=r"gateway is off.*--enable-grpc-gateway"):
        await store.get("a")


async def test_a_certificate_that_the_gateway_refuses_is_named(start_etcd, connect, tmp_path):
    authority, ca = trustme.CA(), tmp_path / "ca.pem"
    authority.cert_pem.write_to_path(ca)
    plain, named = tmp_path / "plain.pem", tmp_path / "named.pem"
    for path, name in {plain: None, named: "broker"}.items():
        issued = authority.issue_cert("127.0.0.1", common_name=name)
        issued.private_key_and_cert_chain_pem.write_to_path(path)
    etcd = start_etcd(tls=MutualTls(ca, plain))
    trust = {"etcd_ca": str(ca), "etcd_cert": str(plain)}
    turn_auth_on(etcd, tls=etcd_tls(load_settings({"etcd": etcd.url} | trust, {}, None)))
    assert await put(connect(etcd, **LOGIN, **trust), "a")
    with pytest.raises(StoreUnavailable, match="common name"):
        await put(connect(etcd, **LOGIN, etcd_ca=ca, etcd_cert=named), "a")


def test_a_user_needs_a_password_which_is_never_shown():
    with pytest.raises(InvalidArgument, match="set both"):
        load_settings({"etcd_user": "broker"}, {}, None)
    assert LOGIN["etcd_password"] not in repr(load_settings(LOGIN, {}, None))
