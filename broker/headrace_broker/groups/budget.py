"""A limit on the memory that clients can make a coordinator keep.

Each *owner*, a group or a transactional id, is charged an estimate of the memory that it takes.
Only growth is ever refused. So stored state always loads, even past a limit that has been lowered,
and a client that overwrites its own state, as an offset commit does, is not affected by the others.

No owner may take more than a quarter of the limit. The last quarter is a reserve for small owners
that already exist, so that a client that fills the rest does not stop their rebalances.
"""

from collections.abc import Callable

from headrace.units import format_size
from headrace_broker.errors import ApiError, Code, warn_seldom

RequireRoom = Callable[[int], None]
"""A callback that takes the bytes by which an owner is about to grow, and raises `ApiError` unless
they fit."""

_SMALL_OWNER_SHARE = 256
"""An owner may use the reserve while it has no more than the limit divided by this."""


class Budget:
    """One coordinator's memory account. `setting` names the limit in error messages."""

    def __init__(self, setting: str, limit_bytes: int) -> None:
        self.used_bytes = 0
        self._setting = setting
        self._limit_bytes = limit_bytes
        self._charges: dict[str, int] = {}

    def charge(self, owner: str, change_bytes: int) -> None:
        """Record a change, which is negative when memory is freed."""
        if change_bytes:
            self.used_bytes += change_bytes
            if size_bytes := self._charges.pop(owner, 0) + change_bytes:
                self._charges[owner] = size_bytes

    def require_room(self, owner: str, growth_bytes: int, code: Code) -> None:
        """Raise `ApiError` with `code` unless an owner may grow by this much. Charges nothing."""
        if growth_bytes <= 0:
            return
        limit_bytes, quarter_bytes = self._limit_bytes, self._limit_bytes // 4
        size_bytes = self._charges.get(owner, 0) + growth_bytes
        has_reserve = owner in self._charges and size_bytes <= limit_bytes // _SMALL_OWNER_SHARE
        if size_bytes > quarter_bytes:
            cause = f"{owner[:100]!r} would take more than a quarter of the broker's"
        elif self.used_bytes + growth_bytes > limit_bytes - (0 if has_reserve else quarter_bytes):
            cause = "the broker has reached its"
        else:
            return
        warn_seldom(message := f"{cause} {self._setting} of {format_size(limit_bytes)}")
        raise ApiError(code, message)


def text_bytes(*texts: str | None) -> int:
    """Return the most that the characters of some strings take in memory."""
    return sum(len(text) * (1 if text.isascii() else 4) for text in texts if text)
