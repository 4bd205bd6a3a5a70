"""What sharing a device among trainers gains."""
