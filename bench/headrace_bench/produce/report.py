"""The results, for a terminal."""

from headrace.cli.output import print_table
from headrace.units import format_size
from headrace_bench.produce.contest import Figures, Results

_HEADINGS = [
    "batch",
    "broker",
    "MB/s",
    "range",
    "requests/s",
    "p50 ms",
    "p99 ms",
    "CPU s/GB",
    "ratio",
]


def print_results(results: Results) -> None:
    first = results.scenarios[0]
    print(
        f"Burst produce: {format_size(first.burst_bytes)} over {first.connections} connections "
        f"with {first.in_flight} requests in flight each; all read back and compared.\n"
    )
    rows = []
    for scenario in results.scenarios:
        size = format_size(scenario.batch_bytes)
        rows.append([size, "Headrace", *_cells(scenario.headrace), f"{scenario.ratio:.2f}x"])
        rows.append([size, "Kafka", *_cells(scenario.kafka), ""])
    print_table(_HEADINGS, rows, text_columns=2)
    ours, peer = results.headrace, results.kafka
    print(f"\nHeadrace {ours['version']}, hot tier {ours['hot_tier']}: {ours['promise']}.")
    print(f"Kafka {peer['version']}: {peer['promise']}.")
    print(f"{results.machine}, shared with the load generator.")


def _cells(figures: Figures) -> list[str]:
    return [
        f"{figures.mb_per_s:,.0f}",
        f"{min(figures.mb_per_s_runs):,.0f}-{max(figures.mb_per_s_runs):,.0f}",
        f"{figures.requests_per_s:,.0f}",
        f"{figures.p50_ms:.2f}",
        f"{figures.p99_ms:.2f}",
        f"{figures.cpu_s_per_gb:.2f}",
    ]
