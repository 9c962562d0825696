"""What `stoker serve` runs: a supervised worker and its gateway, as a service."""
