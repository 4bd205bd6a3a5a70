"""Groups under both protocols, with right and wrong requests in every state."""

from dataclasses import dataclass, field

from tests.support.apis import Api, commit, committed, create_topic, ms

_ID_REQUIRED = 79


@dataclass
class _Member:
    instance_id: str | None = None
    id: str = ""
    epoch: int = 0
    owned: list = field(default_factory=list)


def _subscription(topic):
    return b"\0\0\0\0\0\1" + len(topic).to_bytes(2) + topic.encode() + b"\xff" * 4


def _join_fields(side, member, **changes):
    return {
        "group_id": side.name,
        "member_id": member.id,
        "group_instance_id": member.instance_id,
        "session_timeout": ms(600_000),
        "rebalance_timeout": ms(600_000),
        "protocol_type": "consumer",
        "protocols": [{"name": "range", "metadata": _subscription(side.name)}],
    } | changes


def _describe(side, version=5):
    fields = {"groups": (side.name,), "include_authorized_operations": True}
    return side.call(Api.DescribeGroups, version, **fields).groups[0]


def _manage(side):
    """Requests that any client may send at any time."""
    rng, group = side.rng, side.name
    match rng.randrange(6):
        case 0:
            _describe(side, rng.randrange(7))
        case 1:
            with side.quietly():
                listed = side.call(Api.ListGroups, 5).groups
            side.note("listed", [each for each in listed if each.group_id == group])
        case 2:
            side.call(Api.DeleteGroups, 2, groups_names=(group,))
        case 3:
            topics = [
                {
                    "name": rng.choice([group, "barrier", "absent"]),
                    "partitions": [{"partition_index": 0}],
                }
            ]
            side.call(Api.OffsetDelete, 0, group_id=group, topics=topics)
        case 4:
            side.call(Api.OffsetFetch, 8, groups=[{"group_id": group, "topics": None}])
        case 5:
            commit(
                side, group, group, rng.randrange(99), metadata=rng.choice(["", "m", "m" * 5000])
            )
            committed(side, group, group)


def _probe_classic(side, members, generation):
    rng, group = side.rng, side.name
    for _ in range(4):
        member = rng.choice([*members, *members, _Member(id="stranger")])
        instance = rng.choice([member.instance_id] * 4 + [None, "static-0", "other"])
        who = {"member_id": member.id, "group_instance_id": instance}
        claimed = generation + rng.choice([0, 0, 0, -1, 1])
        match rng.randrange(6):
            case 0 | 1:
                side.call(
                    Api.Heartbeat, rng.randrange(5), group_id=group, generation_id=claimed, **who
                )
            case 2:
                commit(
                    side,
                    group,
                    group,
                    rng.randrange(99),
                    version=rng.randint(2, 9),
                    generation_id_or_member_epoch=claimed,
                    **who,
                )
            case 3:
                side.call(
                    Api.SyncGroup,
                    rng.randrange(6),
                    group_id=group,
                    generation_id=generation + 5,
                    assignments=[],
                    **who,
                )
            case 4:
                wrong = [
                    {"session_timeout": ms(5)},
                    {"protocols": []},
                    {"group_id": ""},
                    {"member_id": "stranger"},
                ]
                wrong += [{"protocol_type": "connect"}] * bool(members)
                side.call(
                    Api.JoinGroup,
                    rng.randrange(10),
                    **_join_fields(side, _Member(), **rng.choice(wrong)),
                )
            case 5:
                _manage(side)


def classic(side):
    side.ignored = {"leader"}  # After a leader has left, Kafka takes the first in a hash table.
    create_topic(side, side.name, version=4)
    side.settle()
    members, generation = [], 0
    for _ in range(2):
        for _ in range(7):
            _probe_classic(side, members, generation)
            generation = _rebalance(side, members, generation)
        yield


def _rebalance(side, members, generation):
    rng, group, waiting = side.rng, side.name, {}
    if members and rng.random() < 0.4:
        member = members.pop(rng.randrange(len(members)))
        member_id = "" if member.instance_id and rng.random() < 0.5 else member.id
        leaving = [
            {"member_id": member_id, "group_instance_id": member.instance_id},
            {"member_id": "stranger"},
        ]
        side.call(Api.LeaveGroup, rng.randint(3, 5), group_id=group, members=leaving)
    else:
        taken = {member.instance_id for member in members}
        member = _Member(rng.choice([None, *sorted({"static-0", "static-1"} - taken)]))
        if member.instance_id is None:
            answer = side.call(Api.JoinGroup, rng.randint(4, 9), **_join_fields(side, member))
            assert answer.error_code == _ID_REQUIRED
            member.id = answer.member_id
        waiting[len(members)] = side.connect().send(Api.JoinGroup, 9, **_join_fields(side, member))
        members.append(member)
    if not members:
        return generation + 1
    if len(waiting) < len(members):
        described = side.until(
            lambda: (d := _describe(side)).group_state == "PreparingRebalance" and d
        )
        for each in described.members:  # So that every id is numbered at the same step.
            side.plain(each.member_id, "member_id")
        _probe_classic(side, [each for each in members if each.id], generation)
    for number, each in enumerate(members):
        if number not in waiting:
            waiting[number] = side.connect().send(Api.JoinGroup, 9, **_join_fields(side, each))
    answers = [waiting[number]() for number in range(len(members))]
    for each, answer in zip(members, answers, strict=True):
        each.id = answer.member_id
        side.note(
            "joined",
            {
                "member_id": each.id,
                "rest": (answer.error_code, answer.generation_id, answer.protocol_name),
            },
        )
    [led] = [answer for answer in answers if answer.members]
    side.note("the leader is told", led.members)
    _probe_classic(side, members, led.generation_id)
    assignments = [
        {"member_id": each.id, "assignment": bytes([n])} for n, each in enumerate(members)
    ]
    fields = {"group_id": group, "generation_id": led.generation_id}
    with side.quietly():
        side.call(
            Api.SyncGroup,
            5,
            member_id=led.member_id,
            assignments=assignments,
            protocol_type="consumer",
            protocol_name="range",
            **fields,
        )
    for each in members:
        side.call(Api.SyncGroup, rng.randrange(5), member_id=each.id, assignments=[], **fields)
    if static := [each for each in members if each.instance_id]:
        old, static[0].id = static[0].id, ""
        with side.quietly():
            answer = side.call(Api.JoinGroup, rng.choice([5, 9]), **_join_fields(side, static[0]))
        static[0].id = answer.member_id
        side.note(
            "replaced",
            {"member_id": answer.member_id, "rest": (answer.error_code, answer.generation_id)},
        )
        side.call(
            Api.Heartbeat, 4, member_id=old, group_instance_id=static[0].instance_id, **fields
        )
    return led.generation_id


def _beat(side, member, **changes):
    fields = {
        "group_id": side.name,
        "member_id": member.id,
        "member_epoch": member.epoch,
        "instance_id": member.instance_id,
        "topic_partitions": member.owned,
    }
    if member.epoch == 0:
        fields |= {
            "rebalance_timeout": ms(600_000),
            "subscribed_topic_names": (side.name,),
            "topic_partitions": [],
        }
    with side.quietly():
        answer = side.call(Api.ConsumerGroupHeartbeat, 1, **fields | changes)
    if not answer.error_code:
        member.epoch = answer.member_epoch
        if answer.assignment:
            member.owned = [
                {"topic_id": t.topic_id, "partitions": t.partitions}
                for t in answer.assignment.topic_partitions
            ]
    # Which partitions a member gets is the assignor's business. How many, and when, is not.
    count = answer.assignment and sum(len(t["partitions"]) for t in member.owned)
    what = f"beat by {member.id} in epoch {fields['member_epoch']} with {changes}"
    side.note(what, {"code": answer.error_code, "epoch": answer.member_epoch, "count": count})
    return answer


def modern(side):
    rng, group = side.rng, side.name
    create_topic(side, group, 6, version=4)
    side.settle()
    members = []
    for phase in range(2):
        for number in range(8):
            member = rng.choice(members) if members else None
            if member and member.instance_id and rng.random() < 0.4:
                _beat(side, _Member(member.instance_id, "usurper"))
                _beat(side, member, member_epoch=-2)
                member.id, member.epoch = f"{member.id}+", 0
                _beat(side, member)
            elif len(members) == 3 or (member and rng.random() < 0.3):
                members.remove(member)
                _beat(side, member, member_epoch=-1)
            else:
                id = f"member-{phase}-{number}"
                members.append(_Member(rng.choice([None, f"static-{id}"]), id))
                _beat(side, members[-1])
            for _ in range(3):
                for each in members:
                    _beat(side, each)
                _probe_modern(side, members)
        yield


def _probe_modern(side, members):
    rng, group = side.rng, side.name
    member = rng.choice([*members, *members, _Member(id="stranger", epoch=1)])
    match rng.randrange(6):
        case 0:
            wrong = [
                {"member_epoch": 999},
                {"member_epoch": -3},
                {"server_assignor": "odd"},
                {"group_id": ""},
            ]
            wrong += [{"instance_id": "other"}, {"subscribed_topic_regex": "["}, {"member_id": ""}]
            _beat(side, member, **rng.choice(wrong))
        case 1:
            epoch = member.epoch + rng.choice([0, 0, 1])
            commit(
                side,
                group,
                group,
                rng.randrange(99),
                version=rng.choice([8, 9, 9]),
                member_id=member.id,
                generation_id_or_member_epoch=epoch,
            )
        case 2:
            who = {"member_id": member.id, "member_epoch": member.epoch + rng.randrange(2)}
            side.call(Api.OffsetFetch, 9, groups=[{"group_id": group, "topics": None, **who}])
        case 3:
            side.ignored = {"assignment", "target_assignment"}
            side.call(
                Api.ConsumerGroupDescribe, 1, group_ids=(group,), include_authorized_operations=True
            )
        case _:
            _manage(side)
