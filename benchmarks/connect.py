"""A way into a running store from a new process. It imports little, so that one starts quickly."""

from typing import Any

from cb_core.stores import Store, open_store

Address = str | dict[str, Any]  # A URL, or Django's settings for a database.


def connect(address: Address) -> Store:
    """A process can connect to one database only, since Django's settings are global."""
    if isinstance(address, str):
        return open_store(address)

    import django
    from django.conf import settings

    from cb_django.store import OrmStore

    if not settings.configured:
        if address["ENGINE"].endswith("mysql"):
            import pymysql

            pymysql.install_as_MySQLdb()
        settings.configure(INSTALLED_APPS=["cb_django"], DATABASES={"default": address})
        django.setup()
    return OrmStore()
