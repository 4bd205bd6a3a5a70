"""Detects that a data folder's filesystem was cloned, so that only one copy deletes its uploads.

A clone has the same inodes and the same ownership records (`owned_uploads.py`). Nothing on its disk
differs, so the evidence is kept in the bucket. A running broker writes a new random token to
`owners/ID` every minute, and keeps its latest tokens in its data folder. If the bucket has a token
that the folder lacks, another folder has continued from the same state. The folder that is behind
then gives up ownership of its uploads, as an ordinary copy would, and takes a new id.

A token is durable in the folder before it is sent, so no crash makes a folder look like a clone. If
two folders both have the latest token, the first to renew it remains the owner.
"""

from pathlib import Path

from headrace_broker.clock import new_id
from headrace_broker.tiers.bucket import Bucket, ObjectMissing
from headrace_broker.tiers.device import Disk

RENEW_EVERY_MS = 60_000
_MAX_TOKEN_BYTES = 128


class OwnerToken:
    """A data folder's tokens. Each has the form `ID.RANDOM`, and is the name of an empty file.

    The methods that are not coroutines block.
    """

    def __init__(self, disk: Disk, folder: Path, bucket: Bucket) -> None:
        self.found: str | None = None
        """The token that `is_current` last found in the bucket."""
        self._disk = disk
        self._folder = folder
        self._bucket = bucket
        self._tokens: list[str] = []
        self._unsent: str | None = None

    def load(self) -> None:
        for folder in (self._folder.parent, self._folder):
            self._disk.make_folder(folder)
            self._disk.sync(folder.parent)
        self._tokens = self._disk.names(self._folder) or [self._write(new_id().hex)]
        self._disk.sync(self._folder)

    def take_new_id(self) -> None:
        self._disk.remove(self._folder)
        self._disk.sync(self._folder.parent)
        self._unsent = self.found = None
        self.load()

    async def is_current(self) -> bool:
        """Say whether this folder is still the owner. Raises `BucketError`."""
        try:
            data = await self._bucket.get(self._object_name, 0, _MAX_TOKEN_BYTES)
            self.found = str(data, "utf-8", "replace")
        except ObjectMissing:
            self.found = None
        return self.found is None or self.found in self._tokens

    def prepare(self) -> None:
        """Make the next token durable. Call this after `is_current`, and then `send`."""
        if self._unsent is None:
            self._tokens.append(token := self._write(self._id))
            self._disk.sync(self._folder)
            for old in set(self._tokens) - {token, self.found}:
                self._disk.remove(self._folder / old)
                self._tokens.remove(old)
            self._unsent = token

    async def send(self) -> None:
        """Write the token from `prepare` to the bucket. Raises `BucketError`."""
        assert self._unsent is not None
        await self._bucket.put(self._object_name, self._unsent.encode())
        self._unsent = None

    @property
    def _id(self) -> str:
        return self._tokens[0].partition(".")[0]

    @property
    def _object_name(self) -> str:
        return f"owners/{self._id}"

    def _write(self, id: str) -> str:
        self._disk.write(self._folder / (token := f"{id}.{new_id().hex}"), 0, [])
        return token
