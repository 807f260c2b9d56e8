PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PROJECT := -e '.[admin-theme,flask,prometheus,redis,requests]'
# Many tests mostly wait, so there are more workers than cores. They also start hundreds of
# Python processes, each of which would compile the project again if bytecode were not cached.
WORKERS ?= 4
PYTEST = PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n $(WORKERS) --dist worksteal

.PHONY: demo test test-all test-oldest oldest lint docs bench clients goodput overload hang guards drivers service quota overview parking drill cost soak uwsgi
.DELETE_ON_ERROR:

demo: $(VENV)/.demo
	@exec $(BIN)/python -m example_project.demo $(ARGS)

test: $(VENV)/.dev
	$(PYTEST) -m 'not slow' $(ARGS)

test-all: $(VENV)/.dev
	$(PYTEST) $(ARGS)

# The tests of all that touches a dependency, on the oldest versions that pyproject.toml allows.
USES_DEPENDENCIES = $(addprefix tests/,django flask clients cli monitoring stores/test_redis*.py \
	stores/test_database*.py drivers/test_redis.py calls/test_fast_path.py guards/test_bulkheads.py guards/test_last_good.py)

test-oldest: oldest
	$(MAKE) test-all VENV=$(VENV)/oldest ARGS="$(USES_DEPENDENCIES) $(ARGS)"

oldest: $(VENV)/oldest.txt
	$(MAKE) $(VENV)/oldest/.dev VENV=$(VENV)/oldest PIP_ARGS='--no-compile --constraint $<'

$(VENV)/oldest.txt: pyproject.toml .ci/oldest.py | $(VENV)/.pip
	$(BIN)/python .ci/oldest.py > $@

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.speed $(ARGS)

clients: $(VENV)/.dev
	$(BIN)/python -m benchmarks.speed clients

goodput: $(VENV)/.dev
	$(BIN)/python -m benchmarks.goodput $(ARGS)

overload: $(VENV)/.dev
	$(BIN)/python -m benchmarks.overload $(ARGS)

hang: $(VENV)/.dev
	$(BIN)/python -m benchmarks.overload.chart

guards: $(VENV)/.dev
	$(BIN)/python -m benchmarks.guards

drivers: $(VENV)/.dev
	$(BIN)/python -m benchmarks.drivers

service: $(VENV)/.dev
	$(BIN)/python -m benchmarks.service

quota: $(VENV)/.dev
	$(BIN)/python -m benchmarks.quota $(ARGS)

overview: $(VENV)/.dev
	$(BIN)/python -m benchmarks.overview

parking: $(VENV)/.dev
	$(BIN)/python -m benchmarks.parking $(ARGS)

drill: $(VENV)/.dev
	$(BIN)/python -m benchmarks.drill

cost: $(VENV)/.dev
	$(BIN)/python -m benchmarks.store_cost

soak: $(VENV)/.dev
	$(BIN)/python -m benchmarks.soak $(ARGS)

uwsgi: $(VENV)/.uwsgi

$(VENV)/.pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	@touch $@

$(VENV)/.demo $(VENV)/.dev $(VENV)/.uwsgi: $(VENV)/.%: pyproject.toml | $(VENV)/.pip
	$(BIN)/python -m pip install --quiet $(PROJECT) --group $* $(PIP_ARGS)
	@touch $@
