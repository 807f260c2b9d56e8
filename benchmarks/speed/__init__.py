"""Our speed and memory beside the other Python breakers."""
