"""What code and settings say of one breaker."""

from abc import ABC, abstractmethod

from cb_core.circuit.outcomes import Matcher
from cb_core.config.declaration import NO_DECLARATION, Declaration, Layer
from cb_core.fleet.declarations import Declared
from cb_core.fleet.records import Origins
from cb_core.history.recorder import Subject
from cb_core.runtime.context import WorkerContext
from cb_core.runtime.options import CallOptions
from cb_core.util.process import locked


class Configured(ABC):
    declared: Declared  # The policy's fields, without the operator's tuning.

    def __init__(self, name: str, around: WorkerContext, layer: Layer) -> None:
        self.name = name
        self.subject = Subject(name)
        self.around = around
        self.layer = layer
        self._combine(NO_DECLARATION)

    @property
    def made_at_run_time(self) -> bool:
        return self.subject.group is not None

    def declare(self, declaration: Declaration) -> None:
        with locked():
            merged = self.declaration.merged(declaration, self.name)
            if merged is not self.declaration:
                self._combine(merged)
                self._redeclared()

    def matcher(self, option: str, options: CallOptions) -> Matcher | None:
        """Return `failures` or `ignore`: from this breaker's settings, code or the defaults."""
        if option in self.layer.matchers:
            return self.layer.matchers[option]
        in_code: Matcher | None = getattr(options, option)
        return self.around.defaults.matchers.get(option) if in_code is None else in_code

    def _combine(self, declaration: Declaration) -> None:
        layers = {
            "defaults": self.around.defaults.policy,
            "code": {key: value for key, (value, _) in declaration.fields.items()},
            "settings": self.layer.policy,
        }
        sources = {key: source for source, fields in layers.items() for key in fields}
        self.declaration = declaration
        fields = {key: layers[source][key] for key, source in sources.items()}
        self.declared = Declared(fields, Origins(declaration.allows, sources))

    @abstractmethod
    def _redeclared(self) -> None: ...
