from tests.support.projects import script


def test_a_timed_call_has_the_callers_language_and_connections_of_its_own(tmp_path):
    done = script(
        """
        import django, django.conf
        django.conf.settings.configure(
            INSTALLED_APPS=["cb_django"], CIRCUIT_BREAKERS={"STORE": "memory://"},
            DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db"}},
        )
        django.setup()
        from django.core.cache import caches
        from django.db import connections
        from django.utils import translation
        from cb_django import breakers

        def query():
            connections["default"].cursor().execute("SELECT 1")
            return connections["default"], caches["default"], translation.get_language()

        translation.activate("de")
        ours, theirs = query(), breakers.get("a", timeout=60).call(query)
        print(bool(ours[0].connection), theirs[0].connection, theirs[2])
        print(ours[1] is caches["default"], ours[1] is theirs[1])
        """,
        cwd=tmp_path,
    )
    assert (done.stdout, done.stderr) == ("True None de\nTrue False\n", "")


def test_importing_the_django_package_does_not_trouble_other_breakers():
    done = script(
        """
        import cb_core, cb_django
        print(cb_core.Registry().get("a", timeout=60).call(int))
        """
    )
    assert (done.stdout, done.stderr) == ("0\n", "")
