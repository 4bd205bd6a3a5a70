"""What a password may be, and how `headrace user` salts one."""

from headrace.errors import InvalidArgument

ITERATIONS = 8192
SALT_BYTES = 24
_MAX_BYTES = 1024


def encode_password(password: str) -> bytes:
    data = password.encode(errors="surrogateescape") if isinstance(password, str) else b""
    if not 0 < len(data) <= _MAX_BYTES or not password.isprintable():
        raise InvalidArgument(f"a password needs from 1 to {_MAX_BYTES} printable characters")
    return data
