"""What every part of the worker may use: the log, host resources, threads and the compute lock."""
