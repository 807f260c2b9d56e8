"""What happened to each breaker over time.

Each worker sends *deltas*: what it has counted since it last sent. One worker at a time *folds*
them, which adds them to the stored totals and deletes them.
"""
