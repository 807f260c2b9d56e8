"""The parts behind `cb_django.cache`, `cb_django.db` and `cb_django.mail`."""
