"""The parts behind `cb_django.cache` and `cb_django.mail`."""
