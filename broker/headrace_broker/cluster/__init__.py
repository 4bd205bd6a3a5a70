"""What the doors decide with: topics, their settings, and producer ids."""
