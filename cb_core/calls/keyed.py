"""`protect(name, key=...)`: choose a breaker for each call from its arguments."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from enum import Enum
from typing import Any

from cb_core.calls.site import CallSite
from cb_core.circuit.libraries import is_abort, lineage
from cb_core.config.declaration import Declaration
from cb_core.errors import ConfigError
from cb_core.runtime.worker import Worker
from cb_core.util.text import MAX_GROUP, MAX_NAME, clean_name, quoted


class KeyedSites:
    def __init__(self, plain: CallSite, key: Callable[..., object], declared: Declaration) -> None:
        self._plain = plain
        self._name = plain.ref.name
        self._key = key
        self._declared = declared
        # Keys that find no room keep their guards and fallback, and cannot cut one another off.
        self._overflow = CallSite(plain.ref, replace(plain.options, is_evidence=False, probe=False))

    def choose(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> CallSite:
        worker = self._plain.ref.find_worker()
        if not worker.sync.is_fresh:
            worker.sync.wait()
        return self._site(worker, args, kwargs)

    async def choose_async(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> CallSite:
        worker = self._plain.ref.find_worker()
        if not worker.sync.is_fresh:
            await worker.sync.wait_async()
        return self._site(worker, args, kwargs)

    def _site(self, worker: Worker, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> CallSite:
        name = self._name_for(worker, args, kwargs)
        if name is None:
            return self._plain
        options = self._plain.options
        site = CallSite.at_run_time(worker, name, self._name, options, self._declared, is_key=True)
        return site or self._overflow

    def _name_for(
        self, worker: Worker, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> str | None:
        # The warning shows neither the key nor an error's text: either may hold a user's data.
        try:
            key = self._key(*args, **kwargs)
        except Exception as error:
            if is_abort(error):
                raise
            problem = f"raised {type(error).__name__}"
        else:
            key = key.value if isinstance(key, Enum) else key
            problem = f"returned {type(key).__name__}"
            if isinstance(key, str | int) or "uuid.UUID" in lineage(key):
                try:
                    return clean_name(f"{self._name}/{clean_name(str(key))}")
                except ValueError:
                    problem = "returned text that is no valid name"
        worker.context.warnings.once(
            self,
            f"The key function of breaker {self._name!r} {problem}, so the call runs under "
            f"{self._name!r} itself. It should return a whole number, a UUID, or printable text "
            f"without '*' of up to {MAX_NAME - len(self._name) - 1} characters.",
        )
        return None


def check_key(name: str, key: object, *, parks: bool) -> None:
    if not callable(key) or inspect.iscoroutinefunction(key):
        raise ConfigError(
            f"Invalid key={quoted(key)}: expected a plain function of the call's arguments, "
            "such as key=lambda shard, query: shard."
        )
    if len(name) > MAX_GROUP:
        raise ConfigError(f"With key, a name can have {MAX_GROUP} characters. Give a shorter one.")
    if parks:
        raise ConfigError(
            "park cannot go with key, since there would be no limit to the number of backlogs. "
            "Put park on a function of its own that calls this one."
        )
