"""The feed: tables for trainers, leased on this host and copied elsewhere."""
