"""Arrow blocks: their schemas, filters and statistics, and the checks on untrusted ones."""
