"""The features that a worker and the control room take in, each in a folder of its own."""
