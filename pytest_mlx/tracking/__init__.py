"""Result records, the history, verdicts and steps."""
