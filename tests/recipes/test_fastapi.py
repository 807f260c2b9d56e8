"""The guide to FastAPI beside Django."""

import asyncio

import httpx

from cb_core import Registry
from tests.recipes.pages import blocks


def test_a_switch_made_in_another_service_becomes_a_503(tmp_path):
    settings, source = blocks("integrations.md", "FastAPI beside Django")
    store, shop, service = f"sqlite:///{tmp_path}/breakers.db", {}, {}
    exec(settings, shop)
    exec(source.replace(shop["CIRCUIT_BREAKERS"]["STORE"], store), service)

    async def get():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(service["api"])) as client:
            return await client.get("http://api/price")

    other = Registry(store, service="shop")
    try:
        other.control.force_open("prices")
        assert service["breakers"].control.status("prices").mode == "forced_open"
        refused = asyncio.run(get())
        assert (refused.status_code, "Retry-After" in refused.headers) == (503, True)
        service["breakers"].control.release("prices")
        assert asyncio.run(get()).json() == 10
    finally:
        other.close()
        service["breakers"].close()
