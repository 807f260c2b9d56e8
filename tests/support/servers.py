"""Start real servers on loopback, and kill, freeze and stop them by process id."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg
import pymysql
import pytest
import redis

from tests.support import slow
from tests.support.calls import eventually


def program(name, *folders):
    slow.check_allowed(name)
    found = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *map(str, folders)]))
    return found or pytest.skip(f"{name} is not installed")


def free_port():
    """Return a port that no test running beside this one is given for about a minute.

    A closed connection leaves it in TIME_WAIT, where only a server that asks for it can have it.
    """
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        listener.accept()[0].close()
        return listener.getsockname()[1]


class Server:
    """`url` or `database`, Django's settings for it, says how to reach it."""

    def __init__(self, folder, user, command, port, connect):
        self.folder, self.port = Path(folder), port
        self.process = None
        self._user, self._command, self._connect = user, command, connect

    def start(self):
        log = self.folder / "log"
        with log.open("a") as output:
            self.process = subprocess.Popen(
                self._command, user=self._user, cwd=self.folder, stdout=output, stderr=output
            )

        def is_up():
            assert self.process.poll() is None, log.read_text()
            with socket.socket() as probe:  # PyMySQL leaves a failed socket to the collector.
                if probe.connect_ex(("127.0.0.1", self.port)):
                    return False
            with suppress(psycopg.OperationalError, pymysql.OperationalError, redis.RedisError):
                self._connect()
                return True
            return False

        eventually(is_up, 90)

    def _signal(self, number):
        parent = psutil.Process(self.process.pid)
        parent.suspend()  # So that it starts no child meanwhile.
        family = [*parent.children(recursive=True), parent]
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return family

    def freeze(self):
        self._signal(signal.SIGSTOP)

    def thaw(self):
        self._signal(signal.SIGCONT)

    def kill(self):
        family = self._signal(signal.SIGKILL)
        self.process.wait()
        eventually(lambda: all(map(_has_ended, family)))


def _has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextmanager
def _server(set_up, serve, port, connect, stop_signal=signal.SIGTERM):
    # The databases do not run as root.
    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "empty.conf").touch()
        if user:
            shutil.chown(folder, user)
            shutil.chown(Path(folder, "empty.conf"), user)
        if set_up:
            done = subprocess.run(
                set_up(folder), user=user, cwd=folder, check=False, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stdout + done.stderr
        server = Server(folder, user, serve(folder), port, connect)
        try:
            server.start()
            yield server
        finally:
            if server.process and server.process.poll() is None:
                server.thaw()
                server.process.send_signal(stop_signal)
                server.process.wait()


@contextmanager
def postgresql(durable=False, replica_of=None):
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    initdb, postgres, port = program("initdb", *debian), program("postgres", *debian), free_port()

    def set_up(folder):
        if replica_of is None:
            return [initdb, f"{folder}/data", "-Utest", "-Atrust", "-NEUTF8", "--no-locale"]
        source = ["-h127.0.0.1", f"-p{replica_of.port}", "-Utest", "-cfast"]
        return [program("pg_basebackup", *debian), f"-D{folder}/data", "-RN", *source]

    def execute(statement="SELECT 1"):
        with psycopg.connect(f"host=127.0.0.1 port={port} user=test dbname=postgres") as connection:
            connection.execute(statement)

    with _server(
        set_up,
        lambda folder: [
            *(postgres, f"-D{folder}/data", f"-p{port}", f"-k{folder}"),
            *("-h127.0.0.1", f"--fsync={durable}", "-N200"),
        ],
        port,
        execute,
        signal.SIGINT,
    ) as server:
        server.database, server.execute = _database("postgresql", port, "test", "postgres"), execute
        server.url = f"postgresql://test@127.0.0.1:{port}/postgres"
        yield server


@contextmanager
def pgbouncer(**options):
    """A new PostgreSQL, which is its `behind`, in transaction mode with three connections."""
    daemon, port = program("pgbouncer", "/usr/sbin"), free_port()

    def serve(folder):
        Path(folder, "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={behind.port} user=test\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\n"
            "server_round_robin = 1\nmax_client_conn = 200\n"
        )
        return [daemon, f"{folder}/pgbouncer.ini"]

    url = f"postgresql://test@127.0.0.1:{port}/postgres"
    with (
        postgresql(**options) as behind,
        _server(None, serve, port, lambda: psycopg.connect(url).close()) as server,
    ):
        server.url, server.behind = url, behind
        server.database = _database("postgresql", port, "test", "postgres")
        yield server


@contextmanager
def mariadb(*options):
    """Anyone may do anything, until a statement says FLUSH PRIVILEGES."""
    install, daemon = program("mariadb-install-db"), program("mariadbd", "/usr/sbin")
    port = free_port()

    def create_database():
        with pymysql.connect(host="127.0.0.1", port=port, user="root") as connection:
            connection.query("CREATE DATABASE IF NOT EXISTS shop COLLATE utf8mb4_general_ci")

    def files(folder):
        # A server that starts deletes every temporary table in its tmpdir, also another server's.
        return ["--no-defaults", f"--datadir={folder}/data", f"--tmpdir={folder}"]

    with _server(
        lambda folder: [install, *files(folder), "--auth-root-authentication-method=normal"],
        lambda folder: [
            *(daemon, *files(folder), f"--socket={folder}/socket"),
            *(f"--port={port}", "--bind-address=127.0.0.1", "--skip-grant-tables"),
            *("--default-time-zone=+05:00", *options),
        ],
        port,
        create_database,
    ) as server:
        server.database = _database("mysql", port, "root", "shop")
        server.url = f"mysql://root@127.0.0.1:{port}/shop"
        yield server


def url_of(database):
    """Return the URL for Django's settings of one of these databases."""
    scheme = database["ENGINE"].rpartition(".")[2]
    return "{}://{USER}@{HOST}:{PORT}/{NAME}".format(scheme, **database)


def _database(engine, port, user, name):
    engine = f"django.db.backends.{engine}"
    return {"ENGINE": engine, "HOST": "127.0.0.1", "PORT": port, "USER": user, "NAME": name}


@contextmanager
def redis_server(*options, name="redis-server"):
    daemon, port = program(name), free_port()

    def ping():
        with redis.Redis("127.0.0.1", port) as client, suppress(redis.AuthenticationError):
            client.ping()

    where = ["--port", str(port), "--bind", "127.0.0.1"]
    saving = [] if "--sentinel" in options else ["--save", ""]
    with _server(
        None, lambda folder: [daemon, f"{folder}/empty.conf", *where, *saving, *options], port, ping
    ) as server:
        server.url = f"redis://127.0.0.1:{port}/0"
        yield server


@contextmanager
def memcached():
    """`stop_and_save` keeps its items for the next start. SIGTERM, SIGINT and SIGKILL lose them."""
    daemon, port = program("memcached"), free_port()
    with _server(
        None,
        lambda folder: [daemon, "-l127.0.0.1", f"-p{port}", "-t1", f"-e{folder}/items"],
        port,
        lambda: None,
        signal.SIGKILL,
    ) as server:

        def stop_and_save():
            server.process.send_signal(signal.SIGUSR1)
            server.process.wait()
            time.sleep(1 - time.time() % 1)  # Started within the same second, it discards them.

        server.url, server.stop_and_save = f"127.0.0.1:{port}", stop_and_save
        yield server
