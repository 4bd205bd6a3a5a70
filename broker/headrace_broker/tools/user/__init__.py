"""`headrace user`: editing users and ACLs, through a broker or in its stopped data folder.

Read `command.py` first. `rights.py` turns arguments into ACLs, and `rule_stores.py` saves them.
"""
