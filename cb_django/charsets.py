"""Databases whose character set cannot hold every breaker's name."""

from django.db.backends.base.base import BaseDatabaseWrapper

_QUERIES = {
    # The columns that hold names, or before `migrate` the default that they will get.
    "mysql": "SELECT IF(COUNT(*), MAX(NULLIF(character_set_name, 'utf8mb4')), "
    "NULLIF(@@character_set_database, 'utf8mb4')) FROM information_schema.columns "
    "WHERE table_schema = DATABASE() AND LEFT(table_name, 10) = 'cb_django_' "
    "AND column_name = 'name'",
    # SQL_ASCII stores any bytes.
    "postgresql": "SELECT NULLIF(NULLIF(current_setting('server_encoding'), 'UTF8'), 'SQL_ASCII')",
}


def narrow_charset(connection: BaseDatabaseWrapper) -> str | None:
    """Return the name of the character set of our tables, unless it holds all of Unicode."""
    if connection.vendor not in _QUERIES:
        return None
    with connection.cursor() as cursor:
        cursor.execute(_QUERIES[connection.vendor])
        charset: str | None = cursor.fetchone()[0]
    return charset


def is_charset_error(error: BaseException | None) -> bool:
    """Tell whether the database refused a character, in this error or in one that caused it."""
    if error is None:
        return False
    state = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
    # PostgreSQL's "untranslatable character", and MySQL's "incorrect string value".
    return state == "22P05" or error.args[:1] == (1366,) or is_charset_error(error.__cause__)
