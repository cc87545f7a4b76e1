"""From measurements to findings: pure functions, with no I/O and no wording."""
