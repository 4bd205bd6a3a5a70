"""Published operations. A version never changes, and its code never expires."""

import msgspec

from headrace.errors import InvalidArgument
from headrace_flow.contents import Scanner
from headrace_flow.definition.model import Operation
from headrace_flow.store.blobs import BlobStore
from headrace_flow.store.index import Index, encoded


class Operations:
    """The operations that are published in a store, for any of its flows to use."""

    def __init__(self, index: Index, blobs: BlobStore) -> None:
        self._index = index
        self._blobs = blobs

    def all(self) -> list[Operation]:
        rows = self._index.rows("SELECT definition FROM operations ORDER BY name, version")
        return [msgspec.json.decode(text, type=Operation) for (text,) in rows]

    def publish(self, operations: list[Operation], scanner: Scanner) -> None:
        """Publish operations with their code, atomically.

        Raises `InvalidArgument` if one of the versions is already published with another
        definition.
        """

        def record() -> None:
            known = {str(each): each for each in self.all()}
            for each in operations:
                if known.get(str(each), each) != each:
                    raise InvalidArgument(f"{each} is published, and differs; raise its version")
                row = (each.name, each.version, each.code.id, encoded(each))
                self._index.run("INSERT OR IGNORE INTO operations VALUES (?, ?, ?, ?)", *row)

        self._blobs.upload_and_index([each.code for each in operations], scanner.paths, record)
