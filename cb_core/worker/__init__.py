"""The breakers' state in one process, and its link to the fleet."""
