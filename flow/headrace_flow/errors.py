"""The errors that flows add to the client's."""

from headrace.errors import Error


class NotFound(Error, LookupError):
    """The store has no such run, step or output, or no longer has its contents."""


class FlowStoreUnavailable(Error):
    """The index or a back end cannot be reached or written. Nothing is known to be lost."""


class StoreBusy(FlowStoreUnavailable):
    """A back end is throttling requests, failing or out of reach, so a later try may work."""


class OverQuota(Error):
    """Storing a run's contents would take its project over its quota."""


class Damaged(Error):
    """A stored file is missing, or its bytes do not match its digest."""

    def __init__(self, digest: str, cause: str) -> None:
        super().__init__(f"the stored file {digest[:12]} {cause}")
        self.digest = digest
