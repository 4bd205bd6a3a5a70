"""Work on a data folder that no broker has open: verifying, repairing and restoring it."""
