"""The folder in which the processes of one user on one host keep the files that they share."""

import errno
import os
import stat
from pathlib import Path


def private_path(key: str) -> Path:
    """Return the key's own path in that folder. Raise `OSError` if others could write there."""
    import hashlib  # These two are slow to import, and a store in memory needs neither.
    import tempfile

    if not hasattr(os, "getuid"):
        raise OSError(errno.ENOTSUP, "this system is not Unix")
    user = os.getuid()
    folder = Path(tempfile.gettempdir(), f"breakerboard-{user}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != user or found.st_mode & 0o077:
        raise PermissionError(errno.EACCES, f"{folder} is not a private folder of this user")
    return folder / hashlib.sha256(os.fsencode(key)).hexdigest()[:24]
