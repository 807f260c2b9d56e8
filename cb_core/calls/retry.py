"""The arguments that an attempt uses up. A retry that got only their rest would lose data."""

import io
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

from cb_core.circuit.libraries import lineage

# Each framework's upload, and its attribute that holds the file.
_UPLOADS = {
    "django.core.files.base.File": "file",
    "starlette.datastructures.UploadFile": "file",
    "tempfile._TemporaryFileWrapper": "file",
    "werkzeug.datastructures.file_storage.FileStorage": "stream",
}
# Another module's iterator, such as a database's cursor, may well be meant for reuse.
_ITERATOR_MODULES = ("builtins", "itertools", "csv", "_csv")
_PLAIN = (str, int, float, bytes, dict, list, tuple, type(None))


class Streams:
    """The files and iterators among a call's arguments, as they were before its first attempt."""

    def __init__(self, arguments: Iterable[Any]) -> None:
        self._positions: list[tuple[io.IOBase, int]] = []
        self._can_rewind = True
        for argument in arguments:
            if type(argument) not in _PLAIN:
                self._note(argument)

    def _note(self, argument: Any) -> None:
        for name in lineage(argument) & _UPLOADS.keys():
            # Not through a property, which may open the file.
            return self._note(vars(argument).get(_UPLOADS[name]))
        kind = type(argument)
        if issubclass(kind, io.IOBase):
            try:
                self._positions.append((argument, argument.tell()))
            except (OSError, ValueError):  # It is a pipe, or is closed.
                self._can_rewind = False
        elif kind.__module__ in _ITERATOR_MODULES and issubclass(kind, Iterator | AsyncIterator):
            self._can_rewind = False
        return None

    def rewind(self) -> bool:
        """Put each file back where it was. Tell whether the arguments are whole again."""
        try:
            for file, position in self._positions if self._can_rewind else ():
                if file.tell() != position:
                    file.seek(position)
        except (OSError, ValueError):
            return False
        return self._can_rewind
