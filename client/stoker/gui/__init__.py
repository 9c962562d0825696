"""The code that `stoker.qt` and `stoker.tk` share. Nothing here imports a GUI toolkit."""
