"""gRPC's statuses count as the HTTP statuses that they stand for."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest


@pytest.fixture(scope="module")
def address():
    def answer(code, context):
        context.abort(grpc.StatusCode[code.decode()], "no")

    methods = {"Get": grpc.unary_unary_rpc_method_handler(answer)}
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool, [grpc.method_handlers_generic_handler("Shop", methods)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        yield f"127.0.0.1:{port}"
        server.stop(None).wait()


DIRECT = [("grpc.enable_http_proxy", 0)]


def get(address, code):
    with grpc.insecure_channel(address, DIRECT) as channel:
        channel.unary_unary("/Shop/Get")(code.encode(), timeout=30)


async def get_async(address, code):
    async with grpc.aio.insecure_channel(address, DIRECT) as channel:
        await channel.unary_unary("/Shop/Get")(code.encode(), timeout=30)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"failures": grpc.RpcError}])
@pytest.mark.parametrize(
    ("code", "failures"),
    [
        *[(code, 0) for code in ("NOT_FOUND", "INVALID_ARGUMENT", "ALREADY_EXISTS", "ABORTED")],
        *[(code, 0) for code in ("PERMISSION_DENIED", "UNAUTHENTICATED", "RESOURCE_EXHAUSTED")],
        *[(code, 2) for code in ("UNAVAILABLE", "DEADLINE_EXCEEDED", "INTERNAL", "UNKNOWN")],
    ],
)
def test_only_the_servers_own_faults_count(breakers, address, code, failures, options):
    protect = breakers.protect("shop", **options)
    with pytest.raises(grpc.RpcError):
        protect(get)(address, code)
    with pytest.raises(grpc.RpcError):
        asyncio.run(protect(get_async)(address, code))
    assert breakers.get("shop").status().failures == failures
