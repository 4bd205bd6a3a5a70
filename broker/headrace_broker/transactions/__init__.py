"""Transactions. `state` decides, `service` is the coordinator, `participants` sends its orders, and
`leaders` carries them out."""
