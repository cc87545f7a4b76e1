"""The built-in benchmarks and their floors."""
