"""Keeps the numbers of closed standard streams from being given to sockets and pipes."""

import os


def fill_standard_streams() -> None:
    """Open the null device as each that is closed, or a print could land in one of our sockets."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
