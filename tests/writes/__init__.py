"""Results that go somewhere: into an existing array, by key, or through a norm."""
