"""What a step is given once its inputs are known, and so the key of its result."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from urllib.parse import quote

from headrace.errors import DataError
from headrace_flow.contents import fingerprint
from headrace_flow.definition.graph import StepNode
from headrace_flow.definition.model import (
    ALL,
    BEST,
    FILE,
    INPUTS,
    OUTPUTS,
    TOPIC,
    Flow,
    InputSource,
    Rows,
)
from headrace_flow.definition.placeholders import TOPIC_FACTS, as_text, fill
from headrace_flow.engine.ranking import best
from headrace_flow.store.runs import StepRecord

_SUFFIX = re.compile(r"(?<=.)(\.\w{1,12}(\.(gz|zst|bz2|xz))?)$")
_MAX_NAME_CHARACTERS = 200


@dataclass
class Recipe:
    """Paths are relative to the step's folder, so they are the same wherever it runs."""

    node: StepNode
    contents: dict[str, str] = field(default_factory=dict)
    topics: dict[str, Rows] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    chosen: dict[str, str] = field(default_factory=dict)
    values: dict[str, str] = field(default_factory=dict)
    """For the placeholders."""

    @property
    def key(self) -> str:
        """Nothing in it says which flow, step, broker or host, nor with what resources."""
        step = self.node.step
        topics = {path: rows.id for path, rows in self.topics.items()}
        outputs = sorted(step.outputs)
        # As the command gets them: a fingerprint would put a table's keys in order.
        params = {name: as_text(value) for name, value in self.node.params.items()}
        return fingerprint((step.run, step.env, params, self.contents, topics, outputs))

    @property
    def command(self) -> tuple[str, ...]:
        return tuple(fill(word, self.values) for word in self.node.step.run)

    @property
    def env(self) -> dict[str, str]:
        return {name: fill(value, self.values) for name, value in self.node.step.env.items()}


def recipe_of(
    node: StepNode, flow: Flow, nodes: Mapping[str, StepNode], records: Mapping[str, StepRecord]
) -> Recipe:
    """All that it needs must be done. Raises `DataError` if a sweep has no winner."""
    recipe = Recipe(node, contents={"": node.step.code})
    recipe.values |= {f"out.{name}": f"{OUTPUTS}/{name}" for name in node.step.outputs}
    recipe.values |= {f"param.{name}": as_text(value) for name, value in node.params.items()}
    for name, link in node.step.inputs.items():
        suffix = _suffix(link)
        path = recipe.values[f"in.{name}"] = f"{INPUTS}/{name}{'' if link.kind == ALL else suffix}"
        if link.kind == TOPIC:
            rows = recipe.topics[path] = flow.topics[link.source]
            facts = dict(zip(TOPIC_FACTS, (flow.broker, rows.topic, rows.name), strict=True))
            recipe.texts[path] = json.dumps(facts)
            recipe.values |= {f"in.{name}.{fact}": value for fact, value in facts.items()}
        elif link.kind == FILE:
            recipe.contents[path] = flow.files[link.source].id
        elif link.kind == ALL:
            for source in node.feeds[name]:
                entry = f"{path}/{_entry(nodes[source])}{suffix}"
                recipe.contents[entry] = records[source].outputs[link.output].id
        else:
            source = node.feeds[name][0]
            if link.kind == BEST:
                source = recipe.chosen[name] = _winner(flow, link, node.feeds[name], records)
            recipe.contents[path] = records[source].outputs[link.output].id
    return recipe


def _suffix(link: InputSource) -> str:
    """Many programs go by it. The rest of a file's name is left out, so renaming costs nothing."""
    if link.kind == TOPIC:
        return ".json"
    found = _SUFFIX.search(link.output or PurePath(link.source).name)
    return found[1] if found else ""


def _entry(node: StepNode) -> str:
    name = quote(node.label or node.name, safe="=,")
    return name if len(name) <= _MAX_NAME_CHARACTERS else fingerprint(name)


def _winner(
    flow: Flow, link: InputSource, names: list[str], records: Mapping[str, StepRecord]
) -> str:
    objective = flow.steps[link.source].objective
    assert objective
    if not (winner := best(names, objective, records)):
        raise DataError(
            f"{link.source!r} gave no number for {objective.metric!r}; write it to metrics.json"
        )
    return winner
