"""The command line, the dashboard and the views for machines. They join the features' parts."""
