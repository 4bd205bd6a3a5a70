"""Downloading a running broker's backup to a file, which appears only once whole and checked."""

import os
import tarfile
from collections.abc import Generator
from contextlib import closing
from http.client import IncompleteRead
from pathlib import Path
from tempfile import TemporaryDirectory

from headrace.connection.bootstrap import Bootstrap
from headrace.connection.web_client import WebClient
from headrace.errors import BrokerUnavailable, Error, InvalidArgument
from headrace.units import MIB
from headrace_broker.admin.backup import archive
from headrace_broker.tiers.disk import LocalDisk

_TIMEOUT_S = 600
"""The HTTP timeout, which is long because the broker sends nothing until its hot tier is
spilled."""


def download(address: str, path: Path) -> archive.BackupManifest:
    try:
        if path.exists() and not path.is_file():
            raise InvalidArgument(f"{path} is not a plain file; name a file for the backup")
        if path.exists() and path.stat().st_size and not tarfile.is_tarfile(path):
            raise InvalidArgument(f"{path} exists and is no backup; name another file")
        with TemporaryDirectory(prefix=".headrace-", dir=path.parent) as scratch:
            (draft := Path(scratch, "draft")).touch(0o600)
            with draft.open("r+b") as file, closing(_chunks(Bootstrap(address))) as chunks:
                file.writelines(chunks)
                file.seek(0)
                manifest = archive.unpack(file, lambda *_: None, of="what the broker sent")
                os.fsync(file.fileno())
            draft.replace(path)
        LocalDisk().sync(path.parent)
    except Error:
        raise
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}; choose another place") from error
    return manifest


def _chunks(target: Bootstrap) -> Generator[bytes, None, None]:
    web = WebClient(target.find_http(), target.credentials, timeout_s=_TIMEOUT_S)
    with closing(web), web.request("GET", "backup") as response:
        try:
            while chunk := response.read(MIB):
                yield chunk
        except (IncompleteRead, ConnectionError) as error:
            raise BrokerUnavailable(
                "the broker broke off the backup; see its log, and try again"
            ) from error
