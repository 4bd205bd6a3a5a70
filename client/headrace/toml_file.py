"""Reading a TOML file as people save it."""

import codecs
import tomllib
from pathlib import Path
from typing import Any

from headrace.errors import InvalidArgument


def read_toml(path: Path, *, example: str) -> dict[str, Any]:
    """Raises `InvalidArgument`. After a syntax error, `example` shows what is expected."""
    try:
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return tomllib.loads(data.decode("utf-16" if wide else "utf-8-sig"))
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}; check the path") from error
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise InvalidArgument(f"{path} is not valid TOML: {error}; {example}") from error
