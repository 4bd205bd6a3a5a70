"""Results by their keys, and the claims that keep two runs from computing one twice.

A claim also says what its step has set aside, so the runs of a store share their hosts.
"""

import msgspec

from headrace_flow.contents import Artifact
from headrace_flow.definition.model import Resources
from headrace_flow.store.blobs import BlobStore
from headrace_flow.store.index import Index, encoded
from headrace_flow.store.runs import Maker


class Result(msgspec.Struct, frozen=True):
    outputs: dict[str, Artifact]
    metrics: dict[str, float | None]
    made_by: Maker


class Reservation(msgspec.Struct, frozen=True):
    run: int
    host: str
    machine: str
    needs: Resources
    gpu: str | None


class Cache:
    """Call its methods within a transaction, which also records what was decided."""

    def __init__(self, index: Index, blobs: BlobStore) -> None:
        self._index = index
        self._blobs = blobs

    def find(self, key: str) -> Result | None:
        if not (text := self._index.value("SELECT result FROM results WHERE key = ?", key)):
            return None
        result = msgspec.json.decode(text, type=Result)
        return result if all(self._blobs.has(a.id) for a in result.outputs.values()) else None

    def offer(self, key: str, result: Result) -> None:
        """One that is there stays, since other results may have been made from it."""
        if not self.find(key):
            row = (key, result.made_by.run, encoded(result))
            self._index.run("REPLACE INTO results VALUES (?, ?, ?)", *row)

    def claims(self) -> dict[str, Reservation]:
        for (holder,) in self._index.rows("SELECT DISTINCT holder FROM claims"):
            if not self._index.is_live(holder):
                self._index.run("DELETE FROM claims WHERE holder = ?", holder)
        rows = self._index.rows("SELECT key, reservation FROM claims")
        return {key: msgspec.json.decode(text, type=Reservation) for key, text in rows}

    def claim(self, key: str, reservation: Reservation) -> None:
        row = (key, self._index.holder.id, encoded(reservation))
        self._index.run("INSERT INTO claims VALUES (?, ?, ?)", *row)

    def release(self, key: str) -> None:
        self._index.run("DELETE FROM claims WHERE key = ?", key)
