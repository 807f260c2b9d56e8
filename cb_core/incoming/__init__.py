"""Protected routes and the 503 for a rejection, for every web framework."""
