"""The pure part, without I/O or a clock: the policy, the state machine and its trip rules."""
