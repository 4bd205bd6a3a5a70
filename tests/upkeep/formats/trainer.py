"""A program that publishes tables, saves streams' states, and resumes from them.

It uses the public API alone, so that any release's client can run it. As a script it takes a
function's name and arguments, and prints the result, all as JSON.
"""

import json
import sys
from itertools import islice

import headrace


def publish(address, login):
    """Make a table topic with a pinned snapshot and an unpinned one."""
    who = {"credentials": headrace.Credentials(*login)}
    with headrace.Admin(address, **who) as admin, headrace.Producer(address, **who) as producer:
        admin.create_topic("table", config={"retention.ms": -1})
        for rows, name in [([1, 2, 3], "first"), ([4], "second")]:
            producer.send_table("table", {"x": rows})
            producer.flush()
            admin.create_snapshot("table", name, pinned=name == "first")


def save(address, login):
    """Return the states of a plain and a following stream, each with the batches that came next.

    The follower's next batches span two links. Without those, a resume would shuffle them as one.
    """
    who = {"credentials": headrace.Credentials(*login)}
    plain = {"batch_size": 4, "shuffle": True, "seed": 3}
    following = plain | {"follow": True, "snapshot": "job"}
    with headrace.Admin(address, **who) as admin, headrace.Producer(address, **who) as producer:

        def send(start):
            for partition in (0, 1):
                rows = range(start + 4 * partition, start + 4 * partition + 4)
                producer.send_table("steps", {"x": list(rows)}, partition=partition)
            producer.flush()

        admin.create_topic("steps", partitions=2, config={"retention.ms": -1})
        send(0)
        saved = []
        for options, later in [(plain, ()), (following, (8, 16))]:
            with headrace.Stream(address, "steps", **options, **who) as stream:
                batches = iter(stream)
                done, state = _rows(islice(batches, 1)), stream.state_dict()
                rest = _rows(islice(batches, 1))
                for start in later:
                    send(start)
                    rest += _rows(islice(batches, 2))
            assert sorted(x for rows in done + rest for x in rows) == [*range(8 + 8 * len(later))]
            saved.append({"options": options, "state": state, "rest": rest})
    return saved


def resume(address, login, saved):
    """Return the batches that follow each state."""
    who, found = {"credentials": headrace.Credentials(*login)}, []
    for each in saved:
        options = each["options"] | ({"idle_timeout": 0} if "follow" in each["options"] else {})
        with headrace.Stream(address, "steps", **options, **who) as stream:
            stream.load_state_dict(each["state"])
            found.append(_rows(stream))
    return found


def fill(address, login):
    publish(address, login)
    return save(address, login)


def _rows(batches):
    return [batch["x"].tolist() for batch in batches]


if __name__ == "__main__":
    name, *arguments = json.loads(sys.argv[1])
    print(json.dumps(globals()[name](*arguments)))
