"""The public face of an admitted call."""

from abc import ABC, abstractmethod
from typing import Any, Self

from cb_core.fleet.flush import flushed


class Permit(ABC):
    """Permission to make one call. The first outcome given stands, and later ones do nothing.

    As a context manager it settles itself by how the block ends.
    """

    @abstractmethod
    def success(self) -> None:
        """Count a success."""

    @abstractmethod
    def failure(self, error: BaseException | str | None = None) -> None:
        """Count a failure, whatever `failures` and `ignore` would make of it."""

    @abstractmethod
    def ignore(self) -> None:
        """Count nothing. If the call was a probe, another call may be one."""

    @abstractmethod
    def __enter__(self) -> Self: ...

    @abstractmethod
    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None: ...

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.__exit__(kind, error, traceback)
        await flushed.__aexit__(kind, error, traceback)
