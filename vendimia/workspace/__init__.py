"""The only code that writes to Git, DVC or the registry."""
