"""Sets up the broker's logging: text lines for people, or JSON for a log collector."""

import json
import logging
from datetime import UTC, datetime

from headrace_broker.settings import Settings


class _Json(logging.Formatter):
    def __init__(self, node_id: int) -> None:
        super().__init__()
        self._node_id = node_id

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "node_id": self._node_id,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def set_up_logging(settings: Settings, *, shard: int | None = None) -> None:
    who = "" if shard is None else f"shard {shard}: "
    text = logging.Formatter(f"%(asctime)s %(levelname)s {who}%(message)s")
    handler = logging.StreamHandler()
    handler.setFormatter(_Json(settings.node_id) if settings.log_format == "json" else text)
    logging.basicConfig(level=settings.log_level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)


def set_log_level(settings: Settings) -> None:
    logging.getLogger().setLevel(settings.log_level.upper())
