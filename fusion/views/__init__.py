"""HTML for notebooks and browsers."""
