"""Code, packages and programs, packed once and stored by content hash."""
