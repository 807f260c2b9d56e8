"""The result of a replay."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Replayed:
    """What one replay did."""

    delivered: int = 0
    failed: int = 0
    dead: int = 0  # Newly: they reached `max_attempts` or `max_age`.
    flagged: int = 0  # Newly.
    left: int = 0  # Still waiting or flagged.
    refused: dict[str, str] = field(default_factory=dict)  # Why each breaker let no more through.
