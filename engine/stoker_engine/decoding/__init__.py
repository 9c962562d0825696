"""The decode thread: schedule, decode, emit."""
