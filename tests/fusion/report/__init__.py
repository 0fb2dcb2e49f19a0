"""`explain`, its remedies and its views."""
