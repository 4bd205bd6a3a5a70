"""`headrace doctor`."""

import inspect
import logging
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import typer

from headrace.cli.options import Json, parse_pairs
from headrace.cli.output import print_json, printable
from headrace_broker.app.serve_command import serve
from headrace_broker.settings import load_settings
from headrace_broker.tools.doctor.findings import CheckResult, CheckStatus

app = typer.Typer(add_completion=False)


def doctor(*, as_json: Json = False, **options: Any) -> None:
    """Check that this host suits a broker, and say how to fix what does not.

    Run it as the broker's user, with the settings that `headrace serve` gets. Nothing is changed.

    The exit status is 1 if something would stop or break the broker.
    """
    config, others = options.pop("config"), options.pop("others")
    flags = parse_pairs(others, flag="--set") | {
        name: value for name, value in options.items() if value not in (None, [])
    }
    settings = load_settings(flags, os.environ, config)
    logging.disable()  # The broker's warnings come back as findings.
    from headrace_broker.tools.doctor.checks import (
        examine,  # Imported late, to keep --help fast.
    )

    findings = examine(settings)
    ok = all(finding.status is not CheckStatus.FAIL for finding in findings)
    if as_json:
        print_json({"ok": ok, "findings": list(map(asdict, findings))})
    else:
        for line in _lines(findings):
            print(printable(line))
    if not ok:
        raise typer.Exit(1)


# Give `doctor` every option of `serve`, plus --json, so that the two cannot drift apart.
doctor.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [*inspect.signature(serve).parameters.values(), inspect.signature(doctor).parameters["as_json"]]
)
app.command()(doctor)


def _lines(findings: list[CheckResult]) -> Iterator[str]:
    width = max(len(finding.check) for finding in findings)
    for finding in findings:
        status = finding.status if finding.status is CheckStatus.OK else finding.status.upper()
        yield f"{status:<4}  {finding.check:<{width}}  {finding.found}"
        if finding.fix:
            yield f"{'':<4}  {'':<{width}}  fix: {finding.fix}"
    count = Counter(finding.status for finding in findings)
    verdict = f"{count[CheckStatus.FAIL]} problem(s)" if count[CheckStatus.FAIL] else "Nothing"
    warnings = f", and {count[CheckStatus.WARN]} warning(s) deserve a look" * bool(
        count[CheckStatus.WARN]
    )
    yield ""
    yield f"{verdict} here would stop or break a broker{warnings}."
