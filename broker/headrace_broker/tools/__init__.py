"""The operator's commands that work on a broker's data folder or host.

`doctor/` checks a host, `verify/` checks and repairs a data folder, `backup/` saves and restores
one, and `user/` edits users and ACLs. In each package, read `command.py` first.
"""
