"""Run as `python -m example_project.manage`."""

import os

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ["DJANGO_SETTINGS_MODULE"] = "example_project.shop.settings"
    execute_from_command_line()
