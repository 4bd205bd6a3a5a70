"""Transactions. `state` decides and `service` keeps the log. `participants` writes the markers of
a single broker. In a cluster, `remote` orders them and `leaders` writes them."""
