"""Kafka's compression codecs for a batch's records, with a limit on the decompressed size."""

import mmap
from enum import IntEnum

import cramjam

from headrace.units import MIB, format_size

MAX_DECOMPRESSED_BYTES = 256 * MIB
_XERIAL_MAGIC = b"\x82SNAPPY\x00"
_XERIAL_HEADER_BYTES = 16


class Codec(IntEnum):
    """A compression codec, numbered as in the low three bits of a batch's attributes."""

    NONE = 0
    GZIP = 1
    SNAPPY = 2
    LZ4 = 3
    ZSTD = 4


class DoesNotFit(ValueError):
    """The decompressed records are larger than the space given."""


def compress(codec: int, data: bytes) -> bytes:
    """Compress encoded records, with the framing that every Kafka client can read."""
    match codec:
        case Codec.GZIP:
            return bytes(cramjam.gzip.compress(data))
        case Codec.SNAPPY:
            chunk = bytes(cramjam.snappy.compress_raw(data))
            return _XERIAL_MAGIC + (1).to_bytes(4) * 2 + len(chunk).to_bytes(4) + chunk
        case Codec.LZ4:
            compressor = cramjam.lz4.Compressor(content_checksum=False, block_linked=False)
            compressor.compress(data)
            return bytes(compressor.finish())
        case Codec.ZSTD:
            return bytes(cramjam.zstd.compress(data))
    return data


def decompress(codec: int, data: memoryview) -> memoryview:
    """Decompress records into newly allocated memory. Raises `ValueError`."""
    # The mapping only reserves address space: a page is allocated when it is first written.
    space = mmap.mmap(-1, MAX_DECOMPRESSED_BYTES, mmap.MAP_PRIVATE)
    return decompress_into(codec, data, memoryview(space))


def decompress_into(codec: int, data: memoryview, space: memoryview) -> memoryview:
    """Decompress records into `space`, and return the part of it that they fill.

    Raises `DoesNotFit` if `space` is too small, and `ValueError` for corrupt data or an unknown
    codec.
    """
    try:
        match codec:
            case Codec.GZIP:
                size = cramjam.gzip.decompress_into(data, space)
            case Codec.SNAPPY:
                size = _snappy_into(data, space)
            case Codec.LZ4:
                size = cramjam.lz4.decompress_into(data, space)
            case Codec.ZSTD:
                size = cramjam.zstd.decompress_into(data, space)
            case _:
                raise ValueError(f"compression codec {codec} is unknown")
    except cramjam.DecompressionError as error:
        if "write whole buffer" in str(error):
            raise _does_not_fit(space) from None
        raise ValueError(f"the {Codec(codec).name.lower()} data is corrupt: {error}") from None
    return space[:size]


def _snappy_into(data: memoryview, space: memoryview) -> int:
    """Decompress Snappy, either xerial-framed (Java, kafka-python) or raw (librdkafka)."""
    if data[: len(_XERIAL_MAGIC)] != _XERIAL_MAGIC:
        return _raw_snappy_into(data, space, 0)
    size, position = 0, _XERIAL_HEADER_BYTES
    while position < len(data):
        end = position + 4 + int.from_bytes(data[position : position + 4])
        if end > len(data):
            raise ValueError("the snappy data is cut short")
        size += _raw_snappy_into(data[position + 4 : end], space, size)
        position = end
    return size


def _raw_snappy_into(chunk: memoryview, space: memoryview, position: int) -> int:
    if position + cramjam.snappy.decompress_raw_len(chunk) > len(space):
        raise _does_not_fit(space)
    return cramjam.snappy.decompress_raw_into(chunk, space[position:])


def _does_not_fit(space: memoryview) -> DoesNotFit:
    return DoesNotFit(f"the records decompress to more than {format_size(len(space))}")
