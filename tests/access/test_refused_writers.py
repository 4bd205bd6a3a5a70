"""A writer with no right to write is told so in one line, whichever way it finds out."""

import os

import pytest

from headrace_broker.access.acls import Op, Resource
from tests.support.access import ROOT, acl, grant, new_user
from tests.support.apis import create_topic
from tests.support.commands import fails, headrace_command


def environment_of(user):
    return os.environ | {"HEADRACE_USER": user.user, "HEADRACE_PASSWORD": user.password}


@pytest.mark.parametrize("writes_elsewhere", [False, True])
def test_a_reader_is_told_what_it_lacks(guarded, root, topic, tmp_path, writes_elsewhere):
    create_topic(root, topic)
    user = new_user(root)
    grant(root, acl(user.user, Op.READ, Resource.TOPIC, topic))
    if writes_elsewhere:
        grant(root, acl(user.user, Op.WRITE, Resource.TOPIC, "another"))
    (file := tmp_path / "rows.csv").write_text("n\n1\n")
    at, env = ("--broker", guarded.address), environment_of(user)
    cause = "get the right to write" if writes_elsewhere else "may write to no topic"
    assert cause in fails("load", topic, file, *at, env=env)
    for lines in (1, 200_000):
        assert cause in fails("produce", topic, *at, env=env, input="x\n" * lines)


def test_a_grant_to_an_unknown_name_suggests_a_known_one(guarded, root):
    name, at = new_user(root, "augusta").user, ("--broker", guarded.address)
    result = headrace_command(
        "user", "grant", "augsta", "read", "--topic=t", *at, env=environment_of(ROOT)
    )
    assert (result.returncode, f"did you mean {name!r}" in result.stderr) == (0, True)
