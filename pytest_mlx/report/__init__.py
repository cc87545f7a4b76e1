"""Reports of runs: terminal, Markdown, HTML and exports."""
