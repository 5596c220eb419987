"""The models, their loss, and reading them from files."""
