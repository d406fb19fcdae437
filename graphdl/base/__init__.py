"""What every layer uses: errors that point at the user's line, dtypes, nested containers and Ctrl-C."""
