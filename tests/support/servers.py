"""Start real database servers on loopback, and stop them by process id."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pymysql
import pytest

from tests.support.calls import eventually


def program(name, *folders):
    found = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *map(str, folders)]))
    return found or pytest.skip(f"{name} is not installed")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def _server(set_up, serve, stop_signal, connect):
    # Neither server runs as root.
    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        subprocess.run(set_up(folder), user=user, cwd=folder, check=True, capture_output=True)
        log = Path(folder, "log")
        with log.open("w") as output:
            server = subprocess.Popen(
                serve(folder), user=user, cwd=folder, stdout=output, stderr=output
            )

        def is_up():
            assert server.poll() is None, log.read_text()
            try:
                connect()
            except (psycopg.OperationalError, pymysql.OperationalError):
                return False
            return True

        try:
            eventually(is_up, 90)
            yield
        finally:
            server.send_signal(stop_signal)
            server.wait()


@contextmanager
def postgresql():
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    initdb, postgres, port = program("initdb", *debian), program("postgres", *debian), free_port()
    with _server(
        lambda folder: [
            initdb,
            f"{folder}/data",
            "-Utest",
            "-Atrust",
            "-EUTF8",
            "--no-locale",
            "-N",
        ],
        lambda folder: [
            postgres,
            f"-D{folder}/data",
            f"-p{port}",
            "-h127.0.0.1",
            f"-k{folder}",
            "-F",
        ],
        signal.SIGINT,
        lambda: psycopg.connect(
            host="127.0.0.1", port=port, user="test", dbname="postgres"
        ).close(),
    ):
        engine = "django.db.backends.postgresql"
        yield {
            "ENGINE": engine,
            "HOST": "127.0.0.1",
            "PORT": port,
            "USER": "test",
            "NAME": "postgres",
        }


@contextmanager
def mariadb():
    install, server = program("mariadb-install-db"), program("mariadbd", "/usr/sbin")
    port = free_port()

    def create_database():
        with socket.socket() as probe:  # PyMySQL leaves its socket to the garbage collector.
            if probe.connect_ex(("127.0.0.1", port)):
                raise pymysql.OperationalError
        with pymysql.connect(host="127.0.0.1", port=port, user="root") as connection:
            connection.query("CREATE DATABASE shop COLLATE utf8mb4_general_ci")

    with _server(
        lambda folder: [install, "--no-defaults", f"--datadir={folder}/data"],
        lambda folder: [
            *(server, "--no-defaults", f"--datadir={folder}/data", f"--socket={folder}/socket"),
            *(f"--port={port}", "--bind-address=127.0.0.1", "--skip-grant-tables"),
            "--default-time-zone=+05:00",
        ],
        signal.SIGTERM,
        create_database,
    ):
        engine = "django.db.backends.mysql"
        yield {"ENGINE": engine, "HOST": "127.0.0.1", "PORT": port, "USER": "root", "NAME": "shop"}
