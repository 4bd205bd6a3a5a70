"""Reading a topic as a dataset."""
