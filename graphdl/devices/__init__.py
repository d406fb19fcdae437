"""What a backend is, how one is found, and where arrays live."""
