"""The built-in benchmarks, their floors, and the ceilings that they measure."""
