"""The worker as a process: its start, signals, watchdog and exit."""
