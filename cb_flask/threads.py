"""Give a timeout's thread an app context of its own, and keep it from its caller's sessions."""

import threading
from typing import Any

import wrapt
from flask import current_app, g, has_app_context
from werkzeug.local import LocalProxy

from cb_core.guards import pool
from cb_core.util import queries

_OWNER = "breakerboard.thread"  # In a SQLAlchemy session's `info`: the first thread to use it.


def install() -> None:
    pool.preparations.append(_push_app_context)
    wrapt.register_post_import_hook(_watch_sessions, "sqlalchemy.orm")


def _push_app_context() -> pool.Cleanup | None:
    """Extensions keep a session or a connection for each app context, and close it at teardown."""
    if not has_app_context():
        return None
    context, inherited = current_app.app_context(), _inherited_globals()
    own = vars(context.g)
    own.update(inherited)
    with queries.allowed():  # The app may set up each context with a query.
        context.push()

    def pop(error: BaseException | None) -> None:
        for name, value in inherited.items():  # Teardown must close nothing of the caller's.
            if name in own and own[name] is value:
                del own[name]
        context.pop(error)

    return pop


def _inherited_globals() -> dict[str, Any]:
    """Return what is in the caller's `g`, without its database connections and sessions."""
    call = queries.timed_call.get()
    inherited = {}
    for name, value in vars(g).copy().items():
        if not hasattr(type(value), "rollback"):
            inherited[name] = value
        elif call and not call.own_connection:
            inherited[name] = LocalProxy(queries.check)  # Any use of it raises.
    return inherited


def _watch_sessions(orm: Any) -> None:
    from sqlalchemy.event import listen

    listen(orm.Session, "after_transaction_create", _on_begin)
    listen(orm.Session, "do_orm_execute", lambda statement: _check(statement.session))
    for event in ("before_attach", "before_flush", "before_commit"):
        listen(orm.Session, event, _check)


def _on_begin(session: Any, transaction: Any) -> None:
    if transaction.parent is None:  # An error in an inner one would leave the session inside it.
        _check(session)


def _check(session: Any, *details: Any) -> None:
    """A model that is passed in, or is in `g`, leads to the session that loaded it."""
    thread = threading.get_ident()
    owner = session.info.setdefault(_OWNER, thread)
    call = queries.timed_call.get()
    if call and has_app_context():
        if owner != thread:
            call.refuse(
                "which cannot share its caller's SQLAlchemy session. Pass it plain values, such "
                "as an id, and not a session or a model that has yet to load them."
            )
        queries.check()
