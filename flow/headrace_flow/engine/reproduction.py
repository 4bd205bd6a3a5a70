"""Judging a reproduction: whether its outputs are those of the run that it repeats."""

from collections.abc import Mapping
from typing import Literal

import msgspec

from headrace_flow.engine.notation import amount
from headrace_flow.store.runs import DONE, Run, StepRecord


class Verdict(msgspec.Struct, frozen=True):
    """What a reproduction has shown so far. It is `same` only once every step is compared."""

    result: Literal["same", "differs", "pending", "unknown"]
    text: str


def differences(new: StepRecord, old: StepRecord | None) -> list[str] | None:
    """Return the outputs that differ from the original step's, or None unless both are done."""
    if not (old and old.status in DONE and new.status in DONE):
        return None
    return [output for output, each in new.outputs.items() if old.outputs[output] != each]


def verdict(
    run: Run, records: Mapping[str, StepRecord], originals: Mapping[str, StepRecord]
) -> Verdict:
    if not originals:
        return Verdict("unknown", "not compared, since the original was deleted")
    # A point of a sweep that may fail, and has done so in both runs, has nothing to compare.
    found = [
        differences(new, originals[name])
        for name, new in records.items()
        if run.status != "succeeded" or new.status in DONE or originals[name].status in DONE
    ]
    compared = [each for each in found if each is not None]
    extent = f"{len(compared):,} of {amount(len(found), 'step')} compared"
    if differing := sum(map(bool, compared)):
        text = "1 step differs" if differing == 1 else f"{differing:,} steps differ"
        return Verdict("differs", text + f", with {extent}" * (len(compared) < len(found)))
    if run.status == "running":
        return Verdict("pending", f"{extent} so far")
    if len(compared) < len(found):
        return Verdict("unknown", f"only {extent}")
    return Verdict("same", "no output differs")
