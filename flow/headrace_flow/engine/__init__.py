"""Making runs, and seeing them through."""
