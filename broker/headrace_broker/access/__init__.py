"""Authentication and authorisation, for every listener.

Read `service` first: it logs users in, and changes users and ACLs. `callers` checks a connection's
rights against `acls`. `scram` and `passwords` verify credentials, `tokens` verifies bearer
tokens, and `rules` stores users and ACLs. `quotas` limits what a client may use, and `audit`
records what it has changed or been refused.
"""
