"""Services for every part of the worker: the log, host resources, threads and the compute lock."""
