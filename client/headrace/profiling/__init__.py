"""The stall profiler: where a trainer waits, and why."""
