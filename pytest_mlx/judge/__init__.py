"""Intervals, verdicts, steps and the roofline: pure functions, with no I/O and no wording."""
