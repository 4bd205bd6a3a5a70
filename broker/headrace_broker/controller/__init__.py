"""Membership, leader elections, reassignment, and the recovery of a lost metadata store."""
