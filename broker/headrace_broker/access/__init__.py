"""Authentication and authorisation, for every listener.

Read `service` first: it logs users in, and changes users and ACLs. `callers` checks a connection's
rights against `acls`. `scram` and `passwords` verify credentials, and `rules` stores users and
ACLs.
"""
