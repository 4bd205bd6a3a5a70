"""Kafka's variable-length integers (varints). Signed ones are zigzag-encoded."""


def encode_unsigned(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def encode_signed(value: int) -> bytes:
    return encode_unsigned((value << 1) ^ (value >> 63))


def read_unsigned(data: memoryview, position: int) -> tuple[int, int]:
    """Read a 32-bit varint, and return it with the position after it.

    Raises `IndexError` if the varint is truncated or longer than five bytes.
    """
    value = data[position]
    if value < 0x80:
        return value, position + 1
    value &= 0x7F
    for shift in (7, 14, 21, 28):
        position += 1
        byte = data[position]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position + 1
    raise IndexError("a varint is longer than five bytes")


def read_field(data: memoryview, position: int) -> tuple[memoryview | None, int]:
    """Read length-prefixed bytes, and return them (None if null) with the position after them."""
    zigzag, position = read_unsigned(data, position)
    end = position + (zigzag >> 1)
    return None if zigzag & 1 else data[position:end], end
