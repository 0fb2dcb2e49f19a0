"""From a call on Python values to a jaxpr on arrays, and back."""
