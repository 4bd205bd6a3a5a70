"""Files in and out, for `headrace load` and `headrace export`."""
