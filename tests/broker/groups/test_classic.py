"""What only time does to a classic group. The differential test covers the rest."""

import pytest

from headrace_broker.errors import ApiError, Code
from headrace_broker.groups.classic import (
    ClassicGroup,
    ClassicGroupMetadata,
    ClassicMember,
    MemberIdRequired,
)

SESSION_MS, REBALANCE_MS = 10_000, 60_000


class Story:
    def __init__(self, delay_ms=0):
        self.group, self.now, self.delay_ms = (
            ClassicGroup(ClassicGroupMetadata(), now_ms=0),
            0,
            delay_ms,
        )

    def join(self, name, instance_id=None, must_return=False):
        member = ClassicMember(name, instance_id, "", "", SESSION_MS, REBALANCE_MS, {"range": b""})
        times = {"now_ms": self.now, "delay_ms": self.delay_ms}
        if name in self.group.members:
            self.group.rejoin(member, "consumer", name, **times)
        else:
            self.group.join_anew(
                member, "consumer", name, must_return=must_return, may_skip=True, **times
            )

    def sync(self, *names):
        for name in names:
            generation = self.group.metadata.generation
            self.group.sync(name, None, generation, (None, None), {}, name, now_ms=self.now)

    def wait(self, ms, beating=()):
        """Let time pass, waking the group only when it asks to be."""
        end = self.now + ms
        while self.now < end:
            deadline = self.group.next_deadline_ms()
            assert deadline is None or deadline > self.now, "its timer would spin"
            self.now = min(end, self.now + 3000, deadline or end)
            if self.now == deadline:
                self.group.tick(self.now)
            for name in set(beating) & set(self.group.members):
                try:
                    self.group.heartbeat(
                        name, None, self.group.metadata.generation, now_ms=self.now
                    )
                except ApiError as refusal:
                    assert refusal.code == Code.REBALANCE_IN_PROGRESS  # noqa: PT017

    def answered(self):
        answers, self.group.outbox = self.group.outbox, []
        return sorted(ticket for ticket, _ in answers)

    def shows(self):
        return self.group.state, sorted(self.group.members)


@pytest.fixture
def story():
    story = Story()
    for name in "aba":
        story.join(name)
    story.sync("a", "b")
    story.answered()
    assert story.shows() == ("Stable", ["a", "b"])
    return story


def test_a_silent_member_is_removed_and_then_the_last(story):
    story.wait(SESSION_MS - 1, beating="a")
    assert story.shows() == ("Stable", ["a", "b"])
    story.wait(1, beating="a")
    assert story.shows() == ("PreparingRebalance", ["a"])
    story.wait(SESSION_MS)
    assert story.shows() == ("Empty", [])
    assert story.group.next_deadline_ms() is None


def test_a_member_that_beats_but_never_rejoins_holds_the_others_until_the_timeout(story):
    story.join("c")
    story.join("a")
    story.wait(REBALANCE_MS - 1, beating="b")
    assert story.answered() == []
    story.wait(1)
    assert (story.answered(), story.shows()) == (["a", "c"], ("CompletingRebalance", ["a", "c"]))


def test_a_leader_that_never_assigns_is_removed_and_its_followers_are_answered(story):
    story.join("a")
    story.join("b")
    story.answered()
    story.sync("b")
    story.wait(REBALANCE_MS, beating="a")
    assert (story.answered(), story.shows()) == (["b"], ("PreparingRebalance", ["b"]))


def test_a_static_member_that_misses_a_rebalance_stays_until_its_session_ends():
    story = Story()
    story.join("static", "instance")
    story.join("other")
    story.wait(REBALANCE_MS, beating=["static"])
    assert (story.group.metadata.leader, sorted(story.group.members)) == (
        "other",
        ["other", "static"],
    )
    story.wait(SESSION_MS, beating=["other"])
    assert story.shows() == ("PreparingRebalance", ["other"])


def test_an_id_that_is_never_used_holds_a_rebalance_for_one_session(story):
    with pytest.raises(MemberIdRequired):
        story.join("c", must_return=True)
    story.join("a")
    story.join("b")
    assert story.answered() == []
    story.wait(SESSION_MS)
    assert story.answered() == ["a", "b"]


def test_members_that_start_together_need_one_rebalance():
    story = Story(delay_ms=3000)
    for name in "abc":
        story.join(name)
        story.wait(2000)
    assert story.answered() == []
    story.wait(1000)
    assert (story.answered(), story.group.metadata.generation) == (["a", "b", "c"], 1)
