"""The byte formats that clients and brokers share."""
