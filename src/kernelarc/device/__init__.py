"""Device facts and launch machinery. Exports bundle some of these files."""
