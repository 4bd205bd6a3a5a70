"""The per-value loops for Avro and Protobuf: the C extension if it loads, otherwise its twin.

`scan_twin.py` documents each function. The loops are our own because the libraries that are fast
enough give wrong rows for bad bytes, or never return. See `avro.py` and `protobuf.py`.
"""

import logging

__all__ = ["scan_avro", "scan_protobuf"]

try:
    from headrace.decoding._scan import scan_avro, scan_protobuf
except ImportError as error:
    from headrace.decoding.scan_twin import scan_avro, scan_protobuf

    logging.getLogger("headrace").warning(
        "Headrace's C module %s, so Avro and Protobuf are decoded in Python, many times slower; "
        "install a C compiler and reinstall Headrace",
        "is missing" if isinstance(error, ModuleNotFoundError) else f"does not load ({error})",
    )
