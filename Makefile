PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# PostgreSQL does not run as root, and another user cannot read root's folders.
SERVERS ?= $(if $(filter 0,$(shell id -u)),/opt/tellwhy-servers,$(CURDIR)/.servers)
export PATH := $(SERVERS)/bin:$(PATH)

.PHONY: demo test check docs bench clean servers install-servers

demo: export TELLWHY_SHOP = $(VENV)/demo-shop.db
demo: $(VENV)/has-all
	@rm -f "$$TELLWHY_SHOP"
	$(BIN)/tellwhy run refund "Please refund order A-100, it arrived broken."
	@echo; $(BIN)/tellwhy why last; echo
	$(BIN)/tellwhy run refund "I want my money back for order A-400." --test-causes
	@echo; $(BIN)/tellwhy why last

# The tests start Python hundreds of times, which should not compile tellwhy each time.
test: export PYTHONDONTWRITEBYTECODE =
# Three processes keep two cores busy while a test waits for a server or a lease.
test: $(VENV)/has-dev
	$(BIN)/python -m pytest --numprocesses 3 --dist worksteal $(ARGS)

check: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/has-dev
	$(BIN)/python scripts/event_table.py
	$(BIN)/python scripts/python_reference.py
	$(BIN)/mkdocs build

# The rivals get an environment of their own.
bench: bench/speed/requirements.txt install-servers
	@test -x $(VENV)/rivals/bin/pip || $(PYTHON) -m venv $(VENV)/rivals
	@$(VENV)/rivals/bin/pip install --quiet --disable-pip-version-check --editable . --requirement $<
	$(VENV)/rivals/bin/python -m bench.speed

bench-growth: $(VENV)/has-all
	$(BIN)/python -m bench.growth

bench-local: $(VENV)/has-all
	$(BIN)/python -m bench.local_model $(if $(BFCL),--bfcl "$(BFCL)") $(ARGS)

bench-crashes: $(VENV)/has-all
	$(BIN)/python -m bench.crashes --every-moment
	$(BIN)/python -m bench.crashes

bench-frameworks: $(VENV)/has-dev
	PYTHONPATH=tests $(BIN)/python -m bench.frameworks $(ARGS)

bench-policy: $(VENV)/has-all
	$(BIN)/python -m bench.policy

bench-turns: $(VENV)/has-all install-servers
	$(BIN)/python -m bench.turns $(ARGS)

bench-findings: $(VENV)/has-all
	$(BIN)/python -m bench.findings "$(DATA)" $(ARGS)

bench-injection: $(VENV)/has-all
	$(BIN)/python -m bench.injection

bench-conversations: $(VENV)/has-all
	$(BIN)/python -m bench.conversations "$(DATA)" $(ARGS)

bench-cause: $(VENV)/has-all
	$(BIN)/python -m bench.cause $(ARGS)

bench-backtest: $(VENV)/has-all
	$(BIN)/python -m bench.backtest $(ARGS)

bench-outliers: $(VENV)/has-all
	$(BIN)/python -m bench.outliers "$(DATA)"

bench-memory: $(VENV)/has-all
	$(BIN)/python -m bench.memory "$(DATA)" $(ARGS)

bench-dialogues: $(VENV)/has-all
	$(BIN)/python -m bench.dialogues $(ARGS)

bench-workflow: $(VENV)/has-all
	$(BIN)/python -m bench.workflow

bench-fleet: $(VENV)/has-all install-servers
	$(BIN)/python -m bench.fleet

bench-viewer: $(VENV)/has-all
	$(BIN)/python -m bench.viewer

bench-page: $(VENV)/has-dev
	$(BIN)/python -m bench.page "$(DATA)" $(ARGS)

servers: $(VENV)/has-all install-servers
	@$(BIN)/python tests/support/servers.py

install-servers: $(SERVERS)/bin/llama-server $(SERVERS)/bin/mcp-server-memory

$(SERVERS)/bin/llama-server:
	micromamba create --yes --quiet --prefix "$(SERVERS)" --override-channels --channel conda-forge \
		postgresql=18 pgvector temporalio-cli "llama.cpp=*=cpu*"

$(SERVERS)/bin/mcp-server-memory: | $(SERVERS)/bin/llama-server
	npm install --global --silent --prefix "$(SERVERS)" \
		@modelcontextprotocol/server-filesystem@2026.8.31 @modelcontextprotocol/server-memory@2026.8.31

clean:
	rm -rf "$(VENV)"

# An environment with the extra that the file's name ends in.
$(VENV)/has-%: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("tellwhy needs Python 3.11 or newer. Try: make PYTHON=python3.11")'
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@echo "Installing tellwhy[$*] into $(VENV). This happens once."
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@
