"""Projects: groups of flows that share a storage quota and a default TTL."""

import msgspec

from headrace.units import format_size
from headrace_flow.errors import OverQuota
from headrace_flow.store.index import Index

DEFAULT_TTL_MS = 30 * 86_400_000


class Project(msgspec.Struct, frozen=True):
    """A project's limits and its current size."""

    name: str
    quota_bytes: int | None
    ttl_ms: int
    size_bytes: int
    """The size of the distinct files that its runs reference, even if other projects do too."""


class Projects:
    """The projects of a store."""

    def __init__(self, index: Index) -> None:
        self._index = index

    def all(self) -> list[Project]:
        rows = self._index.rows("SELECT name, quota_bytes, ttl_ms FROM projects ORDER BY name")
        return [
            Project(name, quota_bytes, ttl_ms or DEFAULT_TTL_MS, self._size_bytes(name))
            for name, quota_bytes, ttl_ms in rows
        ]

    def set_quota(self, name: str, quota_bytes: int | None) -> None:
        self._set(name, "quota_bytes", quota_bytes)

    def set_ttl(self, name: str, ttl_ms: int) -> None:
        self._set(name, "ttl_ms", ttl_ms)

    def _set(self, name: str, column: str, value: int | None) -> None:
        change = f"ON CONFLICT (name) DO UPDATE SET {column} = excluded.{column}"
        self._index.run(
            f"INSERT INTO projects (name, {column}) VALUES (?, ?) {change}", name, value
        )

    def require_within_quota(self, name: str) -> None:
        """Raise `OverQuota` if the project's runs reference more than its quota."""
        quota_bytes = self._index.value("SELECT quota_bytes FROM projects WHERE name = ?", name)
        if quota_bytes is not None and (size_bytes := self._size_bytes(name)) > quota_bytes:
            raise OverQuota(
                f"project {name!r} would keep {format_size(size_bytes)}, and its quota is "
                f"{format_size(quota_bytes)}; delete or unpin runs, or raise the quota with "
                "`headrace flow project set`"
            )

    def _size_bytes(self, name: str) -> int:
        query = """
            SELECT coalesce(sum(size_bytes), 0) FROM blobs WHERE digest IN (
                SELECT digest FROM runs JOIN uses ON run = id JOIN parts USING (content)
                WHERE project = ?)"""
        return int(self._index.value(query, name))
