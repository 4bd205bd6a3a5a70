"""The Headrace broker. Its interface is the `headrace serve` command, not these modules."""
