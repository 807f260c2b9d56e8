"""What a protected function returns. Each line that ends in `# mistake` must be an error."""

from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from typing import Any, TypeVar, assert_type, overload

from cb_core import CircuitOpenError, Parked, Registry, RejectedError, last_good, park

breakers = Registry()
T = TypeVar("T")
Json = dict[str, Any]


def sorry(error: Exception, order: int) -> str:
    return "sorry"


def nothing(error: RejectedError, order: int) -> None:
    return None


async def sorry_later(error: Exception, order: int) -> str:
    return "sorry"


def price(order: int) -> int:
    return order


async def price_later(order: int) -> int:
    return order


@breakers.protect
def bare(order: int, *, rush: bool = False) -> int:
    return order


@breakers.protect("a", timeout="2s", fallback=last_good("5m"))
def generic(item: T) -> T:
    return item


@breakers.protect("a", fallback=lambda error, order, rush=False: None)
def optional(order: int, *, rush: bool = False) -> int:
    return order


@breakers.protect("a", fallback=lambda error, query: [])
def search(query: str) -> list[str]:
    return [query]


@breakers.protect("a", fallback=park)
def send(order: int) -> str:
    return "sent"


def functions() -> None:
    assert_type(bare(1, rush=True), int)
    assert_type(generic(b""), bytes)
    assert_type(optional(order=1, rush=True), int | None)
    assert_type(search("a"), list[str])
    assert_type(send(1), str | Parked)
    assert_type(breakers.protect(price, retries=2)(1), int)
    assert_type(breakers.protect(fallback=None)(price)(1), int)
    assert_type(breakers.protect(fallback=sorry)(price)(1), int | str)
    assert_type(breakers.protect(fallback=park(max_attempts=3))(price)(1), int | Parked)

    bare("1")  # mistake
    optional("1")  # mistake
    optional(1, True)  # mistake
    optional(1, hurry=True)  # mistake
    send()  # mistake
    optional(1).bit_length()  # mistake
    send(1).upper()  # mistake


def dicts(is_on: bool) -> None:
    assert_type(breakers.protect(fallback={OSError: sorry})(price)(1), int | str)
    assert_type(breakers.protect(fallback={OSError: lambda e, order: None})(price)(1), int | None)
    assert_type(breakers.protect(fallback={OSError: park})(price)(1), int | Parked)
    assert_type(breakers.protect(fallback={OSError: last_good(60)})(price)(1), int)

    two = breakers.protect(fallback={(OSError, KeyError): sorry, CircuitOpenError: nothing})
    assert_type(two(price)(1), int | str | None)
    mixed = breakers.protect(fallback={OSError: sorry, KeyError: park, Exception: last_good(60)})
    assert_type(mixed(price)(1), int | str | Parked)
    made_before = {OSError: sorry}
    assert_type(breakers.protect(fallback=made_before)(price)(1), int | str)
    assert_type(breakers.protect(fallback=sorry if is_on else None)(price)(1), int | str)


class Shop:
    @breakers.protect("a", fallback=lambda error, shop, order: None)
    def charge(self, order: int) -> int:
        return order

    @breakers.protect("a", fallback=lambda error, shop, order: None)
    async def refund(self, order: int) -> int:
        return order

    @classmethod
    @breakers.protect("a", fallback=lambda error, cls: None)
    def count(cls) -> int:
        return 1

    @staticmethod
    @breakers.protect("a", fallback=sorry)
    def tax(order: int) -> int:
        return order


async def methods(shop: Shop) -> None:
    assert_type(shop.charge(order=1), int | None)
    assert_type(await shop.refund(1), int | None)
    assert_type(Shop.count(), int | None)
    assert_type(shop.tax(1), int | str)

    shop.charge("1")  # mistake
    (await shop.refund(1)).bit_length()  # mistake


async def coroutines() -> None:
    assert_type(await breakers.protect(price_later)(1), int)
    assert_type(await breakers.protect(fallback=sorry)(price_later)(1), int | str)
    assert_type(await breakers.protect(fallback=sorry_later)(price_later)(1), int | str)
    assert_type(await breakers.protect(fallback=park)(price_later)(1), int | Parked)
    assert_type(await breakers.protect(fallback=last_good(60))(price_later)(1), int)
    mixed = breakers.protect(fallback={OSError: sorry_later, RejectedError: park})
    assert_type(await mixed(price_later)(1), int | str | Parked)

    await mixed(price_later)("1")  # mistake


def words(error: Exception, order: int) -> list[str]:
    return ["sorry"]


async def words_later(error: Exception, order: int) -> AsyncIterator[str]:
    yield "sorry"


@breakers.protect("a", fallback=words)
def lines(order: int) -> Iterator[int]:
    yield order


@breakers.protect("a", fallback=words)
def closable_lines(order: int) -> Generator[int, None, None]:
    yield order


@breakers.protect("a", fallback=words)
async def stream(order: int) -> AsyncIterator[int]:
    yield order


@breakers.protect("a", fallback=words_later)
async def closable_stream(order: int) -> AsyncGenerator[int, None]:
    yield order


async def generators() -> None:
    for line in lines(1):
        assert_type(line, int | str)
        line.bit_length()  # mistake
    for line in closable_lines(1):
        assert_type(line, int | str)
    async for item in stream(1):
        assert_type(item, int | str)
    async for item in closable_stream(1):
        assert_type(item, int | str)
    next(lines(1))
    closable_lines(1).close()
    await closable_stream(1).aclose()

    lines("1")  # mistake


# An `Any` in a signature must not spread to the rest of it.


async def no_json(error: Exception, query: Json) -> Json:
    return {}


def no_rows(error: Exception, query: Json) -> list[Json]:
    return []


@breakers.protect("a", fallback=no_json)
async def fetch(query: Json) -> Json | None:
    return query


@breakers.protect("a", fallback=no_rows)
def rows(query: Json) -> Generator[Json, None, None]:
    yield query


@breakers.protect("a", fallback=no_rows)
def all_rows(query: Json) -> list[Json]:
    return [query]


@breakers.protect("a", fallback=sorry)
def anything(order: int) -> Any:
    return order


@overload
def read(query: Json, raw: None) -> Json: ...
@overload
def read(query: Json, raw: bool) -> bytes: ...
def read(query: Json, raw: bool | None) -> Json | bytes:
    return b"" if raw else query


@breakers.protect("a")
def pick(query: Json, item: T) -> T:
    return item


async def without_a_fallback() -> None:
    protect = breakers.protect("a")
    assert_type(protect(read)({}, True), bytes)
    assert_type(pick({}, b""), bytes)
    assert_type(await protect(fetch)({}), Json | None)
    assert_type(protect(all_rows)({}), list[Json])
    assert_type(protect(json_lines)({}), Generator[Json, None, None])

    protect(anything)("1")  # mistake


def json_lines(query: Json) -> Generator[Json, None, None]:
    yield query


async def signatures_with_any() -> None:
    assert_type(await fetch({}), Json | None)
    assert_type(all_rows({}), list[Json])
    for row in rows({}):
        assert_type(row, Json)
    anything(1).whatever()

    await fetch(1)  # mistake
    rows(1)  # mistake
    anything("1")  # mistake
