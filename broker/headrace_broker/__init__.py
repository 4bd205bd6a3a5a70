"""The Headrace broker. Its interface is the `headrace serve` command, not these modules.

Read `app/broker.py` first for the life cycle, and `node.py` for a running broker's parts.

    tools          doctor, verify, backup, restore and user commands
    app            start, stop and the shard supervisor
    kafka, web     the Kafka protocol; HTTP routes and the console
    admin          operations that span brokers
    feed           snapshots, manifests and delivery to trainers
    transactions   the transaction coordinator
    groups         the group coordinator
    replication    the replica manager, ISR tracking and follower fetches
    controller     membership, leader elections and reassignment
    access         users and ACLs
    metadata       the metadata stores, their cache, and topics
    log            partitions and segments
    tiers          the bytes of segments, in memory, on disk and in object storage
    net            connection limits, TLS and RPC between brokers
"""
