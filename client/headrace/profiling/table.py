"""The table that `headrace profile` prints: one row per kind of transfer, over all ranks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from headrace.profiling.records import COPY, FETCH, UNFINISHED, RankProfile
from headrace.units import format_size

HEADINGS = [
    "transfer",
    "stall ms",
    "slack ms",
    "observed ms",
    "occurrences",
    "total stall ms",
    "size",
    "required, per host",
    "link",
]


@dataclass(frozen=True)
class TransferRow:
    """One kind of transfer. Times and sizes are means per transfer, except `total_stall_ms`."""

    name: str
    stall_ms: float
    slack_ms: float
    observed_ms: float
    occurrences: int
    total_stall_ms: float
    size_bytes: float
    required_bytes_per_s: float | None
    """The rate one rank needs to hide the transfer in its slack, or None if there was no slack."""
    ranks_per_host: int
    link_bytes_per_s: float | None

    def cells(self) -> list[str]:
        """Return the row as it is shown, under `HEADINGS`."""
        required, link = self.required_bytes_per_s, self.link_bytes_per_s
        needed = "no slack" if required is None else f"{format_size(required)}/s"
        against = f"{format_size(link)}/s" if link else "-"
        if required is not None:
            needed += f" x {self.ranks_per_host}"
            if link:
                against = f"{required * self.ranks_per_host / link:,.1%} of {against}"
        means = (f"{ms:,.3f}" for ms in (self.stall_ms, self.slack_ms, self.observed_ms))
        totals = (f"{self.occurrences:,}", f"{self.total_stall_ms:,.1f}")
        return [self.name, *means, *totals, format_size(self.size_bytes), needed, against]


def tabulate(
    ranks: Sequence[RankProfile],
    *,
    network_rate: float | None = None,
    device_rate: float | None = None,
) -> list[TransferRow]:
    """Return a row per kind of transfer, the worst first. Rates are in bytes per second."""
    hosts = Counter(rank.host for rank in ranks)
    rows = []
    for name in {name for rank in ranks for name in rank.totals} - {UNFINISHED}:
        totals = [rank.totals[name] for rank in ranks if name in rank.totals]
        count = sum(each.occurrences for each in totals)
        stall_ms = sum(each.stall_ns for each in totals) / count / 1e6
        slack_ms = sum(each.slack_ns for each in totals) / count / 1e6
        size_bytes = sum(each.size_bytes for each in totals) / count
        link = device_rate if name == COPY else network_rate or _card_rate(ranks, name)
        required = size_bytes / (slack_ms / 1000) if slack_ms else None
        times = (stall_ms, slack_ms, stall_ms + slack_ms)
        rows.append(
            TransferRow(
                name,
                *times,
                count,
                stall_ms * count,
                size_bytes,
                required,
                max(hosts.values()),
                link,
            )
        )
    return sorted(rows, key=lambda row: (-row.total_stall_ms, row.name))


def _card_rate(ranks: Sequence[RankProfile], name: str) -> float | None:
    """Return the slowest host's network speed, or None if this transfer stays on its host."""
    if name == FETCH:
        leaves = any(rank.transport == "network" for rank in ranks)
    else:
        leaves = len({rank.host for rank in ranks}) > 1
    rates = [rank.link_bytes_per_s for rank in ranks if rank.link_bytes_per_s]
    return min(rates, default=None) if leaves else None
