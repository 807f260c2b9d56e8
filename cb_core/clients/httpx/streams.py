"""Watch a body as `httpx` or `httpx2` reads it, at the stream that a transport hands its client."""

from collections.abc import AsyncGenerator, Callable, Iterator
from functools import partial
from typing import Any
from weakref import ref

from cb_core.clients.body import Body
from cb_core.fleet.flush import flushed
from cb_core.util import event_loops


class _BaseStream:
    def __init__(self, response: Any, body: Body) -> None:
        self._stream, self._body = response.stream, body
        self._response = ref(response)  # A cycle would keep an abandoned response's socket open.
        self._decoder: Any = None

    def _watch_decoder(self) -> None:
        """See a corrupt body, which the client finds above the stream.

        The client has just chosen its decoder, unless this read is raw. No public name gives it.
        """
        decoder = getattr(self._response(), "_decoder", None)
        if decoder is not None and type(decoder).__name__ != "IdentityDecoder":
            self._decoder, decoder.decode = decoder, partial(_decode, decoder.decode, self._body)

    def _end(self) -> None:
        """Call this before closing, which may be cancelled, or break another task's read."""
        if self._decoder is not None:
            vars(self._decoder).pop("decode", None)
        self._body.end()


def _decode(decode: Callable[[bytes], Any], body: Body, data: bytes) -> Any:
    decoded = body.read(decode, data)
    if isinstance(decoded, bytes):
        return decoded
    return iter(partial(body.read, next, iter(decoded), None), None)  # httpx2 decodes lazily.


class Stream(_BaseStream):
    def __iter__(self) -> Iterator[bytes]:
        self._watch_decoder()
        body = self._body
        body.begin_wait()
        try:
            for chunk in self._stream:
                body.end_wait()
                yield chunk
                body.begin_wait()
                if body.limit:
                    body.limit.left()  # It raises if the time is up.
        except GeneratorExit:
            body.leave()
            raise
        except BaseException as error:
            body.broke(error)
            raise

    def close(self) -> None:
        try:
            self._end()
        finally:
            self._stream.close()


class AsyncStream(_BaseStream):
    def __aiter__(self) -> AsyncGenerator[bytes, None]:
        self._watch_decoder()
        return _Chunks(aiter(self._stream), self._body)

    async def aclose(self) -> None:
        try:
            self._end()
        finally:
            await self._stream.aclose()
        if not self._body.attempt.fast_path:  # Only the general path has outcomes to flush.
            await flushed.__aexit__(None, None, None)


class _Chunks(AsyncGenerator[bytes, None]):
    """httpx2 closes a generator when its reader leaves, so this has a generator's methods.

    It is not a native one, which the event loop would finalize in a race with the one inside it.
    """

    def __init__(self, chunks: Any, body: Body) -> None:
        self._chunks, self._body = chunks, body

    async def __anext__(self) -> Any:
        body = self._body
        body.begin_wait()
        try:
            if body.limit is None:
                return await anext(self._chunks)
            async with event_loops.timeout(body.limit.left()):
                return await anext(self._chunks)
        except StopAsyncIteration:
            raise
        except BaseException as error:
            body.broke(error)
            raise
        finally:
            body.end_wait()

    def asend(self, value: None) -> Any:
        return self.__anext__()

    def athrow(self, *error: Any) -> Any:
        return self._chunks.athrow(*error)

    async def aclose(self) -> None:
        try:
            if isinstance(self._chunks, AsyncGenerator):
                await self._chunks.aclose()
        except BaseException:  # It was cancelled, so the client will not close the stream.
            self._body.leave()
            raise
