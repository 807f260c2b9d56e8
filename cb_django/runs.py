"""Make each request and management command a run, whose calls the exposure lists under its name.

No public hook lies around all of a request's middleware, under both WSGI and ASGI, or around a
command. tests/exposure/test_callers.py fails if a private name that is used here changes.
"""

from functools import cache, partial, wraps
from typing import Any

from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.base import BaseHandler
from django.core.management import BaseCommand
from django.http import HttpRequest
from django.urls import Resolver404, resolve

from cb_core.calls.runs import Run, current_run
from cb_core.features.exposure import jobs
from cb_core.worker.callers import COMMAND, VIEW

_NOT_JOBS = ("runserver", "shell", "test")


@cache  # Once.
def watch() -> None:
    respond, respond_async = BaseHandler.get_response, BaseHandler.get_response_async
    send = ASGIHandler.send_response

    @wraps(respond)
    def get_response(handler: BaseHandler, request: HttpRequest) -> Any:
        run = Run(VIEW, partial(_view_name, request))
        try:
            return _ending(run, respond(handler, request))
        except BaseException:
            run.end_with_status(500)
            raise

    @wraps(respond_async)
    async def get_response_async(handler: BaseHandler, request: HttpRequest) -> Any:
        run = Run(VIEW, partial(_view_name, request))
        try:
            return _ending(run, await respond_async(handler, request))
        except BaseException:  # Django cancels it when its visitor leaves.
            run.abandon()
            raise

    @wraps(send)
    async def send_response(handler: ASGIHandler, response: Any, *args: Any) -> None:
        try:
            await send(handler, response, *args)
        except BaseException:  # Then Django does not close the response.
            if response.streaming and (run := current_run()):
                run.end_with_stream(response.status_code)
            raise

    ASGIHandler.send_response = send_response  # type: ignore[assignment,method-assign]
    BaseHandler.get_response = get_response  # type: ignore[assignment,method-assign]
    BaseHandler.get_response_async = get_response_async  # type: ignore[assignment,method-assign]
    jobs.watch(BaseCommand, "execute", COMMAND, _command_name)
    jobs.watch_tasks()


def _view_name(request: HttpRequest) -> str | None:
    """A middleware may have answered, or failed, before Django looked for the view."""
    try:
        urlconf = getattr(request, "urlconf", None)
        return (request.resolver_match or resolve(request.path_info, urlconf)).view_name
    except Resolver404:
        return None


def _ending(run: Run, response: Any) -> Any:
    if response.streaming:
        response._resource_closers.append(partial(run.end_with_stream, response.status_code))
    else:
        run.end_with_status(response.status_code)
    return response


def _command_name(command: BaseCommand) -> str | None:
    jobs.watch_tasks()  # It may be a queue's worker.
    name = type(command).__module__.rpartition(".")[2]
    return None if name in _NOT_JOBS else name
