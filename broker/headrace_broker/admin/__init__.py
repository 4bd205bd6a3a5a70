"""Operations that span brokers: describing, resetting offsets, browsing records, and backups."""
