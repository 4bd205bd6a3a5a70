"""Quotas, and the broker settings that change while it runs. Each `yield` is a restart."""

from tests.support.apis import Api, config_of, create_topic, set_config, set_quota

_BROKER = 4
_QUOTAS = [
    ({"user": "ada"}, {"producer_byte_rate": 10**9, "request_percentage": 950.5}),
    ({"user": None, "client-id": "etl"}, {"consumer_byte_rate": 10**9}),
    ({"user": "ada", "client-id": None}, {"consumer_byte_rate": 10**8}),
    ({"client-id": "etl"}, {"producer_byte_rate": 5, "consumer_byte_rate": 6}),
    ({"client-id": "etl"}, {"producer_byte_rate": None, "request_percentage": None}),
    ({"user": "bo"}, {"producer_byte_rate": -1}),
    ({"user": "bo"}, {"producer_byte_rate": 1.5}),
    ({"user": "bo"}, {"speed": 1}),
    ({"team": "a"}, {"producer_byte_rate": 1}),
    ({}, {"producer_byte_rate": 1}),
]
_FILTERS = [
    [],
    [("user", 0, "ada")],
    [("user", 1, None)],
    [("user", 2, None)],
    [("client-id", 2, None)],
    [("user", 0, "ada"), ("client-id", 1, None)],
    [("ip", 2, None)],
    [("user", 2, None), ("user", 1, None)],
    [("user", 0, None)],
    [("team", 2, None)],
]


def quotas(side):
    for entity, values in _QUOTAS:
        set_quota(side, entity, **values)
    for _ in range(2):
        side.settle()
        for components in _FILTERS:
            named = [
                dict(zip(("entity_type", "match_type", "match"), c, strict=True))
                for c in components
            ]
            for strict in (False, True):
                with side.quietly():
                    answer = side.call(Api.DescribeClientQuotas, 1, components=named, strict=strict)
                side.note(f"{components} {strict}", (answer.error_code, answer.entries or ()))
        yield


def broker_configs(side):
    name, of_topics = "log.cleaner.min.cleanable.ratio", "min.cleanable.dirty.ratio"
    with side.quietly():
        create_topic(side, side.name)
    set_config(side, "", "log.segment.bytes", "large", kind=_BROKER)
    for value, operation in (("0.25", 0), ("0.75", 0), (None, 1)):
        set_config(side, "", name, value, operation=operation, kind=_BROKER)
        side.settle()
        with side.quietly():
            found = config_of(side, side.name)[of_topics], config_of(side, "", _BROKER).get(name)
        side.note(value, [each and (each.value, each.config_source) for each in found])
    yield
