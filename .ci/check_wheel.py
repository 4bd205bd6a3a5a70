"""Check an installed Headrace against this checkout. Run it with the Python that has the install.

A build goes on without whatever does not compile, and without a page's files if no pattern in
pyproject.toml names them, so nothing else would notice.
"""

from importlib.metadata import distribution
from pathlib import Path

import headrace
from headrace_broker.app.compiled import hot_path

ROOT = Path(__file__).parents[1]
PACKAGES = (
    "client/headrace",
    "broker/headrace_broker",
    "flow/headrace_flow",
    "bench/headrace_bench",
)
NOT_SHIPPED = (".c", ".so", ".pyc")


def missing_files() -> list[str]:
    installed = {str(file) for file in distribution("headrace").files or ()}
    wanted = {
        str(file.relative_to((ROOT / package).parent))
        for package in PACKAGES
        for file in (ROOT / package).rglob("[!.]*")
        if file.is_file() and file.suffix not in NOT_SHIPPED
    }
    return sorted(wanted - installed)


def main() -> None:
    assert not hot_path().fix, hot_path()
    assert not (missing := missing_files()), f"the install lacks {', '.join(missing)}"
    with headrace.TemporaryBroker() as broker:
        with headrace.Producer(broker.address) as producer:
            producer.send_table("rows", {"x": [1, 2, 3]})
        with headrace.Stream(broker.address, "rows", batch_size=3) as stream:
            assert [batch["x"].tolist() for batch in stream] == [[1, 2, 3]]
    print("The install is whole and compiled, and serves a table.")


if __name__ == "__main__":
    main()
