"""Built-in losses. They use nothing that a user cannot."""
