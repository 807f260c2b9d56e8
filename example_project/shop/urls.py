from django.contrib import admin
from django.contrib.staticfiles.views import serve
from django.urls import include, path

from example_project.shop import views

urlpatterns = [
    path("", views.front, name="front"),
    path("checkout/", views.checkout, name="checkout"),
    path("order/", views.order, name="order"),
    path("reviews/", views.reviews, name="reviews"),
    path("upstream/", views.set_upstream, name="upstream"),
    path("admin/", admin.site.urls),
    path("breakers/", include("cb_django.urls")),
    path("static/<path:path>", serve, {"insecure": True}),  # Instead of a web server in front.
]
