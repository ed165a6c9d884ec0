"""The outside: torch modules, frameworks and the command line."""
