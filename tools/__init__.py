"""One file per command: arguments and printing, and no logic."""
