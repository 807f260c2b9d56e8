"""What operations, commands and pages are built from. It knows no feature."""
