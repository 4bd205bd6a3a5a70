"""A model of the results on a slow SATA disk, derived from those measured on this machine's disk.

A slow disk is modelled rather than imposed because the kernel, not Kafka, does Kafka's write-back.
Only a control group can throttle that, which takes privileges and cgroup v2.
"""

from headrace_bench.speed.results import OURS, Entry, Scenario

SATA_MB_PER_S = 445
_BACKLOG_S = 0.75
"""The seconds of disk writes that Headrace lets a burst queue, at the default `max_unsynced`."""


def on_sata(burst: Scenario, burst_bytes: int, sustained: Scenario) -> list[Scenario]:
    """Return the burst and sustained scenarios, with their rates capped as that disk would."""

    def modelled(entry: Entry, ceiling_mb_per_s: float) -> Entry:
        rates = [min(rate, ceiling_mb_per_s) for rate in entry.runs["mb_per_s"]]
        return Entry(entry.durability, entry.max_unsynced, {"mb_per_s": rates})

    waited_s = burst_bytes / 1e6 / SATA_MB_PER_S - _BACKLOG_S
    paced_mb_per_s = burst_bytes / 1e6 / waited_s if waited_s > 0 else float("inf")
    bursts = {
        name: modelled(burst.entries[name], paced_mb_per_s if name == OURS else float("inf"))
        for name in sustained.entries
    }
    drains = {name: modelled(entry, SATA_MB_PER_S) for name, entry in sustained.entries.items()}
    group = f"A disk of {SATA_MB_PER_S} MB/s"
    absorbed = (
        f"{burst.method}. Kafka's page cache takes it all; Headrace slows it to keep max_unsynced"
    )
    return [
        Scenario(group, "burst", absorbed, bursts, "modelled"),
        Scenario(
            group, "sustained", "the measured rate or the disk's, if less", drains, "modelled"
        ),
    ]
