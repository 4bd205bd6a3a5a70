"""Commands that work on a broker's folders or host: doctor, verify, backup, restore and user."""
