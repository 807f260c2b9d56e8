"""How a worker hears of operators' changes and tells of its own state."""
