"""`headrace verify`."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from headrace.cli.options import Json
from headrace.cli.output import print_json, printable
from headrace.errors import Error, InvalidArgument
from headrace.units import format_size
from headrace_broker.settings import load_settings
from headrace_broker.tiers.other_folders import check_others, layout_of
from headrace_broker.tools.folder_lock import hold
from headrace_broker.tools.verify.findings import DamageReport, RepairAction, VerifyReport
from headrace_broker.tools.verify.objects import check_objects
from headrace_broker.tools.verify.repair import repair_folder
from headrace_broker.tools.verify.survey import survey_folder

app = typer.Typer(add_completion=False)


@app.command()
def verify(
    data_dirs: Annotated[list[Path], typer.Argument(metavar="DATA_DIR...", show_default=False)],
    repair: Annotated[
        bool,
        typer.Option("--repair", help="Mend what can be, and move the rest to DATA_DIR/removed."),
    ] = False,
    objects: Annotated[
        bool, typer.Option("--objects", help="Also read back what only object storage has.")
    ] = False,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The broker's settings, for --objects.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check all of a stopped broker's data, with its shards'. Give every data folder.

    Without --repair, nothing is changed. The exit status is 1 if damage remains.
    """
    data_dir, layout, kept = data_dirs[0], layout_of(data_dirs), None
    logging.disable()  # Recovery's warnings come back as findings.
    try:
        if not (layout.metadata.exists() or layout.partitions.exists()):
            raise InvalidArgument(
                f"{data_dir} is not a data folder; name a broker's, or restore a backup and "
                "verify that"
            )
        with ExitStack() as held:
            for shard in layout.shards():
                held.enter_context(hold(shard, to_change=repair))
                check_others(shard)
            surveys = {shard: survey_folder(shard) for shard in layout.shards()}
            for each in surveys.values() if objects else ():
                check_objects(each, load_settings({}, os.environ, config))
            survey = VerifyReport.combined(surveys.values())
            if repair and survey.damage and _is_repairable(survey):
                kept = layout.new_removed()
                for shard, each in surveys.items():
                    if each.damage:
                        repair_folder(shard, each, kept / shard.root.relative_to(layout.root))
    except OSError as error:
        raise Error(
            f"cannot {'repair' if repair else 'verify'} {data_dir}: {error}; "
            "put that right, and run this again"
        ) from error
    if as_json:
        print_json(_document(survey, kept))
    else:
        for line in _lines(survey, kept):
            print(printable(line))
    if survey.damage and not kept:
        raise typer.Exit(1)


def _is_repairable(survey: VerifyReport) -> bool:
    return all(finding.remedy is not RepairAction.NONE for finding in survey.damage)


def _document(survey: VerifyReport, kept: Path | None) -> dict[str, object]:
    def listed(findings: list[DamageReport]) -> list[dict[str, object]]:
        return [asdict(each) | {"file": str(each.file)} for each in findings]

    return {
        "ok": not survey.damage or bool(kept),
        "partitions": survey.partitions,
        "records": survey.records,
        "size_bytes": survey.size_bytes,
        "evicted_bytes": survey.evicted_bytes,
        "objects_checked": survey.objects_checked,
        "stopped_cleanly": survey.stopped_cleanly,
        "damage": listed(survey.damage),
        "torn": listed(survey.torn),
        "repaired": bool(kept),
        "removed": kept and str(kept),
    }


def _lines(survey: VerifyReport, kept: Path | None) -> Iterator[str]:
    yield from map(str, survey.damage)
    if not survey.stopped_cleanly:
        torn = f", and a start discards {len(survey.torn)} torn write(s)" * bool(survey.torn)
        yield f"The last run did not stop cleanly{torn}."
    if survey.partitions or not survey.damage:
        yield (
            f"Checked {survey.records:,} record(s), {format_size(survey.size_bytes)}, "
            f"in {survey.partitions:,} partition(s)."
        )
    if survey.evicted:
        what = f"{len(survey.evicted):,} segment(s), {format_size(survey.evicted_bytes)},"
        if survey.objects_checked:
            yield f"Checked {what} in object storage."
        else:
            yield f"Another {what} are only in object storage; --objects checks those."
    count = Counter(finding.remedy for finding in survey.damage)
    mended, dropped = f"{count[RepairAction.MEND]:,} place(s)", f"{count[RepairAction.DROP]:,}"
    if not survey.damage:
        yield "No damage."
    elif kept:
        yield f"Mended {mended} and gave up {dropped}. What was removed is in {kept}."
    elif _is_repairable(survey):
        yield f"Nothing was changed. --repair would mend {mended} and give up {dropped}."
    else:
        yield "Nothing was changed, and some of this is beyond --repair."
