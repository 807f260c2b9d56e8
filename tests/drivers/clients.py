"""Each driver behind one face: `work` succeeds, and each of `mistakes` is its caller's fault."""

import asyncio
import smtplib
from contextlib import contextmanager, suppress
from importlib import import_module
from uuid import uuid4

import django.db
import sqlalchemy
from django.db.utils import ConnectionHandler
from sqlalchemy.ext.asyncio import create_async_engine

SECRET = "hunter2"  # In a key, a statement, a message and a password.


class Redis:
    def __init__(self, package, port):
        self.library, self.name = import_module(package), f"redis://127.0.0.1:{port}"
        self.error = self.library.ConnectionError
        self.client = self.library.Redis("127.0.0.1", port, **self.options(self.library))
        self.key = f"{SECRET}-{uuid4().hex}"

    def options(self, library):
        from redis.backoff import NoBackoff

        return {"retry": library.retry.Retry(NoBackoff(), 0), "socket_timeout": None}

    def result(self, pending):
        return pending

    def work(self):
        return self.result(self.client.set(self.key, "text"))

    def mistakes(self):
        self.work()
        yield lambda: self.result(self.client.lpush(self.key, 1))
        yield lambda: self.result(self.client.execute_command("NO-SUCH-COMMAND"))
        yield lambda: self.result(self.client.set(self.key, object()))

    def close(self):
        self.client.close()


class AsyncRedis(Redis):
    def __init__(self, package, port):
        super().__init__(package, port)
        self.runner, library = asyncio.Runner(), import_module(f"{package}.asyncio")
        self.client = library.Redis(host="127.0.0.1", port=port, **self.options(library))

    def result(self, pending):
        return self.runner.run(_awaited(pending))

    def close(self):
        self.result(self.client.aclose())
        self.runner.close()


async def _awaited(pending):
    return await pending


class Sql:
    def work(self):
        return self.query(f"SELECT '{SECRET}'")

    def mistakes(self):
        table = f"t{uuid4().hex}"
        self.query(f"CREATE TABLE {table} (id int PRIMARY KEY)")
        self.query(f"INSERT INTO {table} VALUES (1)")
        yield lambda: self.query(f"INSERT INTO {table} VALUES (1)")
        yield lambda: self.query(f"SELEKT '{SECRET}'")
        yield lambda: self.query("SELECT * FROM nowhere")

    def query(self, sql):
        with self.transaction() as execute:
            return execute(sql)


class Alchemy(Sql):
    error = sqlalchemy.exc.OperationalError

    def __init__(self, driver, database, **options):
        scheme = driver.partition("+")[0]
        self.name = f"{scheme}://127.0.0.1:{database['PORT']}"
        place = f"{database['USER']}:{SECRET}@127.0.0.1:{database['PORT']}/{database['NAME']}"
        self.engine = self.create(f"{driver}://{place}", **options)

    def create(self, url, **options):
        return sqlalchemy.create_engine(url, **options)

    @contextmanager
    def transaction(self):
        with self.engine.begin() as connection:
            yield lambda sql: _rows(connection.exec_driver_sql(sql))

    def close(self):
        self.engine.dispose()


def _rows(result):
    return [tuple(row) for row in result] if result.returns_rows else None


class AsyncAlchemy(Alchemy):
    def create(self, url, **options):
        self.runner = asyncio.Runner()
        return create_async_engine(url, **options)

    @contextmanager
    def transaction(self):
        run = lambda pending: self.runner.run(_awaited(pending))  # noqa: E731
        connection = run(self.engine.connect())
        try:
            yield lambda sql: _rows(run(connection.exec_driver_sql(sql)))
            run(connection.commit())
        finally:
            run(connection.close())

    def close(self):
        self.runner.run(self.engine.dispose())
        self.runner.close()


class Django(Sql):
    error = django.db.OperationalError

    def __init__(self, database, **more):
        self.alias = uuid4().hex
        settings = {"default": {}, self.alias: {**database, "PASSWORD": SECRET, **more}}
        self.connection = django.db.connections[self.alias] = ConnectionHandler(settings)[
            self.alias
        ]
        self.name = f"{self.connection.vendor}://127.0.0.1:{database['PORT']}"

    def query(self, sql):
        try:
            return self.execute(sql)
        finally:
            self.connection.close_if_unusable_or_obsolete()  # As at the end of a request.

    def execute(self, sql):
        with self.connection.cursor() as cursor:
            cursor.execute(sql)
            return [tuple(row) for row in cursor.fetchall()] if cursor.description else None

    @contextmanager
    def transaction(self):
        with django.db.transaction.atomic(self.alias):
            yield self.execute

    def close(self):
        with suppress(django.db.Error):
            self.connection.close()
        del django.db.connections[self.alias]


class Mail:
    error = ConnectionError

    def __init__(self, port):
        self.port, self.name = port, f"smtp://127.0.0.1:{port}"

    def send(self, to):
        with smtplib.SMTP("127.0.0.1", self.port, "localhost") as client:
            return client.sendmail("shop@example.invalid", to, f"Subject: {SECRET}\n\ntext")

    def work(self):
        return self.send("ann@example.invalid")

    def mistakes(self):
        yield lambda: self.send("nobody@example.invalid")
        yield lambda: self.send("änn@example.invalid")

    def close(self):
        pass
