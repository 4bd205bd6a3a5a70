"""Networking that the broker's listeners share, and the connections between brokers.

For clients, `connection_quotas` accepts connections within limits, and `tls` holds the TLS
contexts. For calls between brokers, read `peer_rpc` first; `peer_connection` frames its messages,
and `peer_handshake` authenticates both ends.
"""
