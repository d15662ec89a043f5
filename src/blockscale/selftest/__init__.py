"""What `selftest` runs. Each check has a name, and raises if this machine's result is wrong."""
