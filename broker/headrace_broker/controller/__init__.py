"""Cluster membership, leader election, reassignment, and the recovery of a lost metadata store.

Read `controller.py` first: it explains how the controller and partition leaders are elected.

- `admission.py` and `joining.py` take a starting broker into its cluster.
- `reassignment.py` carries out operators' requests: reassign, elect, drain and remove.
- `default_factor.py` decides which topics gain replicas as brokers join.
- `departures.py` keeps the addresses of departed brokers, for librdkafka.
- `store_recovery.py` and `recovery_plan.py` rebuild the store from the brokers' data folders.
"""
