"""Substituting `{in.NAME}`, `{out.NAME}` and `{param.NAME}` in a step's command and environment.

Doubled braces escape a placeholder. Other braces are left alone, and substituted values are not
scanned again.
"""

import json
import re
from collections.abc import Iterable, Mapping

from headrace_flow.definition.model import TOPIC, Step, unknown

TOPIC_FACTS = ("address", "topic", "snapshot")
"""The fields of a topic input, as in `{in.NAME.address}`."""

# Misspellings such as `{input.x}` match too, so that `check` rejects them. Otherwise they would
# reach the command as literal text.
_PLACE = r"(?:in|ins|inputs?|out|outs|outputs?|params?|parameters?)\.[\w.-]+"
_PLACEHOLDER = re.compile(rf"\{{(\{{{_PLACE}\}})\}}|\{{({_PLACE})\}}")


def check(owner: str, step: Step) -> None:
    """Raise `InvalidArgument` if a placeholder names something that the step does not have."""
    known = [f"out.{name}" for name in step.outputs] + [f"param.{name}" for name in step.params]
    for name, link in step.inputs.items():
        known += [f"in.{name}", *(f"in.{name}.{f}" for f in TOPIC_FACTS if link.kind == TOPIC)]
    for name in _names_in([*step.run, *step.env.values()]):
        if name not in known:
            raise unknown(owner, "input, output or parameter", name, known)


def fill(text: str, values: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda match: match[1] or values[match[2]], text)


def as_text(value: object) -> str:
    """Return a parameter's value as a command receives it: a string unchanged, the rest as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _names_in(texts: Iterable[str]) -> list[str]:
    return [match[2] for text in texts for match in _PLACEHOLDER.finditer(text) if match[2]]
