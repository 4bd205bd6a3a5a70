"""Transactions. `state` decides and `service` keeps the log. `participants` writes the markers of
a single broker, and `remote` those of a cluster."""
