"""The addresses of brokers that have stopped or died, which librdkafka must still be told of.

From 2.10, librdkafka destroys its handle for a broker as soon as a Metadata response omits that
broker, and two of its bugs follow. A consumer deadlocks if an OffsetForLeaderEpoch request to the
broker is outstanding (confluentinc/librdkafka#5476). A transactional producer waits for ever if it
has cached the broker as a group's coordinator (confluentinc/librdkafka#5511).

So a departed broker stays in the broker list that librdkafka gets, though never as a leader, a
coordinator or the controller, until its requests have timed out and its cache entries have expired.
The controller keeps each broker's address in the store. All brokers therefore give the same list,
even one that started after the departure.
"""

import msgspec

from headrace_broker.metadata.cache import MetadataCache
from headrace_broker.metadata.records import Listener
from headrace_broker.metadata.stores.store import Delete, Put

LISTED_S = 20 * 60
"""How long a departed broker stays listed. This must exceed the time for which librdkafka caches an
unused coordinator: `metadata.max.age.ms`, 15 min by default."""

_KIND = "address"
_LISTENERS = msgspec.json.Decoder(tuple[Listener, ...])


class Departures:
    """The controller's upkeep of brokers' last known addresses in the metadata store."""

    def __init__(self, cache: MetadataCache) -> None:
        self._cache = cache
        self._noticed_at: dict[int, float] = {}
        """By departed broker, when this controller first found it gone."""

    def changes(self, *, now: float) -> list[Put | Delete]:
        """Return the writes that store running brokers' addresses and delete expired ones."""
        cache, changes = self._cache, []
        for node_id, running in cache.live.items():
            key, address = (_KIND, str(node_id)), msgspec.json.encode(running.listeners)
            if cache.cluster_records.get(key) != address:
                changes.append(cache.cluster_records.change(key, address))
        self._noticed_at = {id: self._noticed_at.get(id, now) for id in departed(cache)}
        expired = (id for id, since in self._noticed_at.items() if now - since >= LISTED_S)
        return changes + [cache.cluster_records.change((_KIND, str(id)), None) for id in expired]

    def reset(self) -> None:
        """Restart the expiry timers, when this broker becomes the controller.

        A broker may have returned and departed again under another controller.
        """
        self._noticed_at.clear()


def departed(cache: MetadataCache) -> dict[int, tuple[Listener, ...]]:
    """Return the last known listeners of each recently departed broker."""
    return {
        int(key): _LISTENERS.decode(value)
        for (kind, key), value in cache.cluster_records.items()
        if kind == _KIND and int(key) not in cache.live
    }
