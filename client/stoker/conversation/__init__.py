"""A chat whose history the client keeps."""
