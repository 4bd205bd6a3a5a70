"""`headrace doctor`: checks that this host suits a broker with the given settings.

Read `checks.py` first: it lists the checks, which the other modules implement by subject.
"""
