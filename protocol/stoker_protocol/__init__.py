"""What a Stoker client and its worker agree on: messages, options, errors and their encoding."""
