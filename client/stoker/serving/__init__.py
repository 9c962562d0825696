"""The service that `stoker serve` runs: a supervised worker and an optional gateway."""
