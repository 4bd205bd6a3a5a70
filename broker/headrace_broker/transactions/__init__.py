"""Transactions. `state` decides, and `service` keeps the log and writes the markers."""
