"""The `kvrelay` command, which composes the services."""
