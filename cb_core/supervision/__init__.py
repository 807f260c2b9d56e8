"""Supervised components: resources that are restarted when they fail."""
