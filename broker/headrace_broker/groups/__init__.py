"""Consumer groups and their offsets. All but `service` is free of I/O and of clocks."""
