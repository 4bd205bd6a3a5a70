"""Wiring: starting a broker, running it, and stopping it."""
