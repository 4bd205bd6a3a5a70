"""The reference and the contributors' guide, held to what there is."""

import inspect
import re

import headrace
from tests.docs.commands import installed
from tests.docs.pages import read


def rows(section):
    """Yield the words in backquotes of each row's first two cells."""
    text = read("docs/reference.md").partition(f"## {section}\n")[2].partition("\n## ")[0]
    for cells in re.findall(r"^\| (`.*?) \|(.*?)\|", text, re.MULTILINE):
        yield [re.findall(r"`(.+?)`", cell) for cell in cells]


def test_it_lists_every_command_and_no_other():
    listed = set()
    for [usage], subcommands in rows("Commands"):
        words = tuple(word for word in usage.split()[1:] if word.islower())
        listed |= {(*words, name) for name in subcommands} or {words}
    assert listed == set(installed())


def test_it_lists_every_public_name_and_the_members_of_each_class():
    listed = {
        name.partition("(")[0]: members for names, members in rows("Python") for name in names
    }
    assert sorted(listed) == sorted(headrace.__all__)
    for name, members in listed.items():
        value = getattr(headrace, name)
        if inspect.isclass(value) and members:
            routines = {key for key, each in vars(value).items() if hasattr(each, "__get__")}
            public = {key for key in routines if not key.startswith("_")}
            assert public <= set(members) <= public | set(inspect.get_annotations(value)), name


def test_the_contributors_guide_has_every_make_target_that_checks_something():
    targets = re.search(r"^\.PHONY:(.*)", read("Makefile"), re.MULTILINE)[1].split()
    listed = re.findall(r"`make ([a-z-]+)`", read("CONTRIBUTING.md"))
    assert set(listed) == set(targets) - {"demo", "constraints"}
