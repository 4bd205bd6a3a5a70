"""The docs as data: their headings, links and blocks of code."""

import re
import textwrap
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted(str(p.relative_to(ROOT)) for p in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])

_BLOCK = r"^ *```(?P<language>\w*)\n(?P<code>(?s:.*?))^ *```$"
_BLOCK_OR_HEADING = re.compile(rf"{_BLOCK}|^#+ (?P<heading>.+)", re.MULTILINE)
_COMMAND = re.compile(r"(?:^|[|/] ?)headrace (?=[a-z])(.*)")


@dataclass(frozen=True)
class Block:
    name: str
    """Its page and heading, as in `client#producer`, and a number if it is not the first there."""
    language: str
    code: str

    @property
    def lines(self):
        return self.code.replace("\\\n", "").splitlines()

    @property
    def commands(self):
        """What follows `headrace` on each line that runs it."""
        is_shell = self.language in ("sh", "")
        return [found[1] for line in self.lines if is_shell and (found := _COMMAND.search(line))]

    @property
    def needs_curl(self):
        return self.language == "sh" and "curl" in self.code.split()


def read(page):
    return (ROOT / page).read_text()


def anchor_of(heading):
    """As GitHub makes it."""
    text = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", heading)
    return re.sub(r"[^\w -]", "", text.strip().lower()).replace(" ", "-")


def anchors(page):
    headings = filter(None, (found["heading"] for found in _BLOCK_OR_HEADING.finditer(read(page))))
    counts = Counter(map(anchor_of, headings))
    return {f"{name}-{n}" if n else name for name, count in counts.items() for n in range(count)}


def links(page):
    prose = re.sub(r"`[^`\n]*`", "", re.sub(_BLOCK, "", read(page), flags=re.MULTILINE))
    targets = re.findall(r'(?:\]\(|(?:src|href)="|^\[.+\]: )([^)"\s]+)', prose, re.MULTILINE)
    return [target for target in targets if not re.match(r"\w+:", target)]


def examples(page):
    """Yield the blocks that are Python or that run `headrace` or `curl`."""
    section, counts = "", Counter()
    for found in _BLOCK_OR_HEADING.finditer(read(page)):
        if found["heading"]:
            section = f"{Path(page).stem}#{anchor_of(found['heading'])}"
            continue
        name = f"{section} {counts[section] + 1}" if counts[section] else section
        block = Block(name, found["language"], textwrap.dedent(found["code"]))
        if block.language == "python" or block.commands or block.needs_curl:
            counts[section] += 1
            yield block
