"""The Hopper configs worth trying, and the time of each."""
