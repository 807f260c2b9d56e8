"""Make a status say what would take a long run of calls to bring about."""

from dataclasses import replace

from cb_core.worker.status import StatusReader


def show_as_limited(monkeypatch, name, admitted, reason="calls take 9 times as long as usual"):
    real = StatusReader.of

    def of(self, asked, *args, **kwargs):
        status = real(self, asked, *args, **kwargs)
        return replace(status, admitted=admitted, limit_reason=reason) if asked == name else status

    monkeypatch.setattr(StatusReader, "of", of)
