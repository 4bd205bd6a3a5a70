"""From the flights topic to a table of numbers: features.py ROWS TABLE MIN_DELAY."""

import sys

import pyarrow.parquet as pq

import headrace

COLUMNS = ["dep_delay", "distance", "sched_dep_time", "month", "day", "arr_delay"]


def main(rows: str, table: str, min_delay: str) -> None:
    late = [("dep_delay", ">=", int(min_delay))]
    with (
        headrace.Stream.from_file(
            rows, batch_size=65536, columns=COLUMNS, filters=late, format="arrow"
        ) as stream,
        pq.ParquetWriter(table, stream.schema) as writer,
    ):
        for batch in stream:
            writer.write_batch(batch.drop_null())
    print(f"Kept {pq.read_metadata(table).num_rows:,} flights.")


if __name__ == "__main__":
    main(*sys.argv[1:])
