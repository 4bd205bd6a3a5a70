"""`headrace flow`."""
