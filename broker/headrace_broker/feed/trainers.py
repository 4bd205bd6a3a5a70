"""The trainers that have lately told this broker of themselves. It takes their word."""

from uuid import UUID

import msgspec

from headrace.connection.feed import PROGRESS_EVERY_S, TrainerProgress

_MAX_TRAINERS = 4096
_SILENCE_S = 5 * PROGRESS_EVERY_S


class Trainer(msgspec.Struct, kw_only=True):
    topic: str
    job: str
    host: str
    pid: int
    rank: int
    world_size: int
    transport: str
    epoch: int
    step: int
    rows_per_s: float
    stall_share: float
    """Of its time, how much its loop spent waiting for a batch."""


class Trainers:
    def __init__(self) -> None:
        self._heard: dict[UUID, tuple[float, Trainer]] = {}

    def hear(self, told: TrainerProgress, *, now: float) -> None:
        self.forget(told.token)
        if len(self._heard) >= _MAX_TRAINERS:
            self.forget(next(iter(self._heard)))
        elapsed_ms, facts = max(told.elapsed_ms, 1), msgspec.structs.asdict(told)
        facts["rows_per_s"] = 1000 * told.rows / elapsed_ms
        facts["stall_share"] = min(told.waited_ms / elapsed_ms, 1)
        self._heard[told.token] = (now, msgspec.convert(facts, Trainer))

    def forget(self, token: UUID) -> None:
        self._heard.pop(token, None)

    def current(self, *, now: float) -> list[Trainer]:
        return [trainer for at, trainer in self._heard.values() if now - at < _SILENCE_S]
