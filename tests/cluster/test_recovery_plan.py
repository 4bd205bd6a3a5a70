"""How a store is told to be behind, and how the folders' images are merged, with no cluster."""

import random
from uuid import UUID

import pytest

from headrace_broker.controller.recovery_plan import FolderReport, branch_heads, rebuild
from headrace_broker.metadata.records import WRITERS
from headrace_broker.metadata.store_image import includes, under, version_vector, writer_key
from headrace_broker.metadata.stores.store import StoreEntry

USERS = "state/facts/user/"


def committed(image, revision, writer, name, value):
    """Return an image after a broker has put a user, or with None removed one."""
    key = writer_key(0, UUID(int=writer))
    new = image | {
        key: StoreEntry(key, b"", revision),
        USERS + name: StoreEntry(USERS + name, value, revision),
    }
    return {key: entry for key, entry in new.items() if entry.value is not None}


def history(image, rng, *, writers, names, first_revision):
    """Return the images that a run of random commits passes through."""
    images, revision = [], first_revision
    for _ in range(rng.randrange(1, 12)):
        revision += rng.randrange(1, 50)
        value = rng.choice([None, b"%d" % revision])
        image = committed(image, revision, rng.choice(writers), rng.choice(names), value)
        images.append(image)
    return images


def recovered(*images):
    reports = dict(enumerate(map(FolderReport.of, images)))
    result = rebuild([images[head] for head in branch_heads(reports)], reports, now_ms=0)
    return {key: StoreEntry(key, value, 1) for key, value in result.items()}


@pytest.mark.parametrize("seed", range(20))
def test_the_newest_of_a_history_is_recovered_whichever_broker_has_it(seed):
    rng = random.Random(seed)
    images = history({}, rng, writers=range(3), names="abc", first_revision=0)
    result = recovered(*rng.sample(images, len(images)))
    assert under(result, USERS) == under(images[-1], USERS)
    assert version_vector(result) == version_vector(images[-1])


@pytest.mark.parametrize("seed", range(20))
def test_both_branches_keep_what_they_added_changed_and_removed(seed):
    rng = random.Random(seed)
    fork = history({}, rng, writers=range(4), names="abcdef", first_revision=0)[-1]
    at = max(entry.revision for key, entry in fork.items() if key.startswith(WRITERS))
    left = history(fork, rng, writers=(0, 1), names="abc", first_revision=at)[-1]
    right = history(fork, rng, writers=(2, 3), names="def", first_revision=at)[-1]
    assert not includes(version_vector(left), version_vector(right))
    assert not includes(version_vector(right), version_vector(left))

    result = recovered(*rng.sample([fork, left, right], 3))
    wanted = {name: value for name, value in under(left, USERS).items() if name in "abc"}
    wanted |= {name: value for name, value in under(right, USERS).items() if name in "def"}
    assert under(result, USERS) == wanted
    assert all(includes(version_vector(result), version_vector(each)) for each in (left, right))
