"""What operators see and change: the operations, the command line, the dashboard and metrics."""
