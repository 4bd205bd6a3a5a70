"""`headrace bench cluster`: replicated writes, failover, and the controller at scale."""
