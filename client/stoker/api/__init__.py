"""The classes and functions that `import stoker` exports."""
