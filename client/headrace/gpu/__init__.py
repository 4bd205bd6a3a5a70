"""Sharing GPUs among trainers."""
