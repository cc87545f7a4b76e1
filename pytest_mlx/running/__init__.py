"""A pytest run that measures or reports: its checks, its state and its record."""
