"""Call sites, and the way of one call through the guards."""
