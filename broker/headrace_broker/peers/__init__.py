"""How a cluster's brokers talk to each other: on a port of their own, by the cluster's secret."""
