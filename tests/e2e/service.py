"""A Flask service with a database, Redis, a broker and a mail server, protected by its config."""

import os
import smtplib

import redis
from celery import Celery
from flask import Flask
from flask_caching import Cache
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import text

from cb_flask import CircuitBreakers

app = Flask(__name__)
app.config.from_prefixed_env()
db, cache = SQLAlchemy(app), Cache(app, config={"CACHE_TYPE": "RedisCache"})
counters = redis.Redis.from_url(app.config["CACHE_REDIS_URL"])
celery = Celery(broker=app.config["BROKER_URL"], backend=app.config["BROKER_URL"])
CircuitBreakers(app)


@celery.task
def ship():
    pass


@app.get("/about")
def about():
    return str(os.getpid())


@app.get("/database")
def database():
    return str(db.session.scalar(text("SELECT 1")))


@app.get("/cache")
def cached():
    cache.set("page", "text")
    return f"{cache.get('page')} {counters.incr('visits')}"


@app.get("/broker")
def broker():
    return ship.delay().id


@app.get("/mail")
def mail():
    with smtplib.SMTP("127.0.0.1", app.config["MAIL_PORT"], "localhost") as client:
        client.sendmail("shop@example.invalid", "ann@example.invalid", "Subject: Hello\n\nHello")
    return "sent"
