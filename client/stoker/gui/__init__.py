"""What `stoker.qt` and `stoker.tk` share. Nothing here imports a toolkit."""
