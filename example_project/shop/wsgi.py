import os

from django.core.wsgi import get_wsgi_application

from example_project.environment import naming_the_worker

os.environ["DJANGO_SETTINGS_MODULE"] = "example_project.shop.settings"
application = naming_the_worker(get_wsgi_application())
