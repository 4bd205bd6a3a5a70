"""Two ways to spoil an input: lying about a number while writing it, and editing its bytes."""

from headrace.records.varint import encode_signed, encode_unsigned

_EDGES = [
    sign * 2**bits + step
    for bits in (0, 7, 15, 16, 24, 31, 32, 63)
    for sign in (1, -1)
    for step in (-1, 0)
]


def near_or_far(rng, value):
    """Return a number that is a little wrong, or at the edge of some integer type."""
    near = [value - 1, value + 1, value - 8, value + 8, value * 2, -value, value << 16]
    return rng.choice(rng.choice([near, _EDGES]))


class Liar:
    """Writes Kafka's integers, and now and then a wrong one."""

    def __init__(self, rng):
        self.rng = rng
        self.lies = 0
        self._rate = rng.choice([0, 0.01, 0.03, 0.1])

    def number(self, value):
        if self.rng.random() >= self._rate:
            return value
        self.lies += 1
        return near_or_far(self.rng, value)

    def fixed(self, value, width):
        return (self.number(value) % 256**width).to_bytes(width)

    def unsigned(self, value):
        return self._padded(encode_unsigned(self.number(value) % 2**35))

    def signed(self, value):
        return self._padded(encode_signed((self.number(value) + 2**63) % 2**64 - 2**63))

    def _padded(self, varint):
        if not (zeros := self.number(0) % 11):
            return varint
        return varint[:-1] + bytes([varint[-1] | 0x80]) + b"\x80" * (zeros - 1) + b"\0"

    def edited(self, data):
        """Return the bytes, one time in four with some changed, lost or repeated."""
        rng, data = self.rng, bytearray(data)
        while data and rng.random() < 0.25:
            self.lies += 1
            at = rng.randrange(len(data))
            span = slice(at, at + rng.choice([1, 1, 4, 16]))
            match rng.randrange(4):
                case 0:
                    data[at] ^= 1 << rng.randrange(8)
                case 1:
                    data[span] = bytes([rng.choice([0, 0x7F, 0x80, 0xFF])]) * len(data[span])
                case 2:
                    data[span] *= rng.choice([0, 2])
                case 3:
                    del data[rng.choice([at, -1, -2, -3]) :]
        return bytes(data)
