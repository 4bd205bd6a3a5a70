"""`headrace bench broker`: the same requests, sent to Headrace and to Apache Kafka.

Read `contest.py` first, for the scenarios. `trials.py` has the method of each, and
`load_generator.py` and `clients.py` are the load generator. A *contender* is a broker under test,
and a *figure* is one measured quantity, named as in `results.UNITS`.
"""
