"""One self-contained HTML page per data set."""
