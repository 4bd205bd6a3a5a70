"""CRC-32C in hardware: the checksum of Kafka's batches and of Headrace's own files."""

from fastcrc.crc32 import iscsi as crc32c

__all__ = ["crc32c"]
