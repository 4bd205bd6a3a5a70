"""The store of a cluster that spans hosts: etcd, with every key under one prefix."""

import ssl
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress

from headrace.connection.credentials import verifying_context
from headrace_broker.errors import StartupError
from headrace_broker.metadata.stores.etcd_gateway import (
    EtcdUser,
    Gateway,
    KeyValue,
    Missing,
    Request,
)
from headrace_broker.metadata.stores.store import (
    ABSENT,
    AtLeast,
    Compacted,
    Delete,
    Put,
    StoreEntry,
    StoreListing,
    StoreUnavailable,
    check_commit,
    end_of,
)
from headrace_broker.settings import Settings

_PAGE_KEYS = 2000
_PAGE_HEDGE_DELAY_S = 1
_LIST_ATTEMPTS = 3


class EtcdStore:
    """A `MetadataStore` on etcd's v3 API, which it calls through the JSON gateway."""

    is_shared = True

    def __init__(
        self,
        endpoints: Sequence[str],
        *,
        prefix: str,
        tls: ssl.SSLContext | None = None,
        user: EtcdUser | None = None,
    ) -> None:
        self._prefix = f"{prefix}/".encode()
        self._gateway = Gateway(endpoints, probe_key=self._prefix, tls=tls, user=user)

    async def get(self, key: str) -> StoreEntry | None:
        reply = await self._gateway.ask("kv/range", self._key(key))
        return self._entry(reply.kvs[0]) if reply.kvs else None

    async def first_revision(self, key: str) -> int:
        reply = await self._gateway.ask("kv/range", self._key(key))
        return reply.kvs[0].create_revision if reply.kvs else ABSENT

    async def list(self, prefix: str) -> StoreListing:
        for _ in range(_LIST_ATTEMPTS):
            with suppress(Missing):
                return await self._read_pages(prefix)
        raise StoreUnavailable("etcd compacts its history faster than the keys can be listed")

    async def _read_pages(self, prefix: str) -> StoreListing:
        request = {**self._range(prefix), "limit": _PAGE_KEYS}
        page = await self._gateway.ask("kv/range", request, hedge_delay_s=_PAGE_HEDGE_DELAY_S)
        listing = StoreListing([*map(self._entry, page.kvs)], page.header.revision)
        while page.more:
            request |= {"key": page.kvs[-1].key + b"\0", "revision": listing.revision}
            page = await self._gateway.ask("kv/range", request, hedge_delay_s=_PAGE_HEDGE_DELAY_S)
            listing.entries.extend(map(self._entry, page.kvs))
        return listing

    async def commit(
        self, expect: Mapping[str, int], changes: Sequence[Put | Delete]
    ) -> int | None:
        check_commit(expect, changes)
        conditions = [self._condition(key, revision) for key, revision in expect.items()]
        # Give an empty commit a read. With no operation at all, an etcd member would check the
        # conditions against its own copy, however stale.
        operations = [*map(self._operation, changes)] or [{"request_range": self._key("")}]
        try:
            reply = await self._gateway.send_once(
                "kv/txn", {"compare": conditions, "success": operations}
            )
        except Missing:
            return None
        return reply.header.revision if reply.succeeded else None

    async def watch(self, prefix: str, *, after: int) -> AsyncGenerator[Sequence[StoreEntry], None]:
        # Start one revision early: etcd lets a watch begin at the very revision that it has
        # compacted, and then omits that revision's deletions.
        request = {"create_request": {**self._range(prefix), "start_revision": max(after, 1)}}
        async with aclosing(self._gateway.stream("watch", request)) as replies:
            async for reply in replies:
                if reply.compact_revision:
                    raise Compacted(f"etcd's history begins at {reply.compact_revision}")
                if reply.canceled:
                    raise StoreUnavailable(f"etcd cancelled a watch: {reply.cancel_reason}")
                if reply.header.revision < after:
                    raise Compacted(f"etcd has gone back to revision {reply.header.revision}")
                if changes := [
                    self._entry(event.kv, is_deleted=event.type == "DELETE")
                    for event in reply.events
                    if event.kv.mod_revision > after
                ]:
                    yield changes

    async def grant(self, ttl_s: int) -> int:
        # A grant is safe to repeat: the spare lease holds no key and soon expires.
        return (await self._gateway.ask("lease/grant", {"TTL": ttl_s})).lease

    async def renew(self, lease: int) -> bool:
        return (await self._gateway.ask("lease/keepalive", {"ID": str(lease)})).ttl_s > 0

    async def revoke(self, lease: int) -> None:
        with suppress(Missing):
            await self._gateway.ask("lease/revoke", {"ID": str(lease)})

    async def close(self) -> None:
        await self._gateway.close()

    def _key(self, key: str) -> Request:
        return {"key": self._prefix + key.encode()}

    def _range(self, prefix: str) -> Request:
        start = self._prefix + prefix.encode()
        return {"key": start, "range_end": end_of(start)}

    def _condition(self, key: str, revision: int) -> Request:
        result, bound = ("GREATER", -1) if isinstance(revision, AtLeast) else ("EQUAL", 0)
        return {
            **self._key(key),
            "target": "MOD",
            "result": result,
            "mod_revision": revision + bound,
        }

    def _operation(self, change: Put | Delete) -> Request:
        if isinstance(change, Put):
            put = {**self._key(change.key), "value": change.value, "lease": str(change.lease)}
            return {"request_put": put}
        keys = self._range(change.key) if change.is_prefix else self._key(change.key)
        return {"request_delete_range": keys}

    def _entry(self, stored: KeyValue, *, is_deleted: bool = False) -> StoreEntry:
        key = stored.key.removeprefix(self._prefix).decode()
        return StoreEntry(key, None if is_deleted else stored.value, stored.mod_revision)


def open_etcd(settings: Settings) -> EtcdStore:
    """Return the store that the settings name. Raises `StartupError`."""
    name, password = settings.etcd_user, settings.etcd_password
    user = EtcdUser(name, password) if name and password else None
    return EtcdStore(settings.etcd, prefix=settings.etcd_prefix, tls=etcd_tls(settings), user=user)


def etcd_tls(settings: Settings) -> ssl.SSLContext | None:
    """Return the TLS context for etcd, or None if no endpoint uses TLS. Raises `StartupError`."""
    if not any(url.startswith("https:") for url in settings.etcd):
        return None
    files = f"etcd_ca {settings.etcd_ca}"
    try:
        context = verifying_context(settings.etcd_ca)
        if settings.etcd_cert:
            files = f"etcd_cert {settings.etcd_cert} with etcd_key {settings.etcd_key or 'in it'}"
            # With no password, an encrypted key would wait for one on the terminal.
            context.load_cert_chain(settings.etcd_cert, settings.etcd_key, password="")
    except OSError as error:
        raise StartupError(
            f"cannot use {files} ({error.strerror}); give unencrypted PEM files that match"
        ) from error
    return context
