"""What every door shares: accepting connections within limits, and TLS."""
