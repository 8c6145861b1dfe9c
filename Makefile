# Needs only Python 3.11 or later and make. Each target installs what it needs, inside this folder.

PYTHON ?= python3
# Options for pytest, for example: make test PYTEST_ARGS="tests/system/sdk -x"
PYTEST_ARGS ?= --numprocesses auto --maxprocesses 4 --dist loadfile

VENV := .venv
# The file in requirements/ that `make dev` installs: dev or lowest. Give another VENV with it.
PINS := dev
BIN := $(VENV)/bin
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check
NODE_PEERS := tests/peers/node
NPM_PEERS := hosts compiled
CHART := helm/mcp-era-gateway
DIST := dist
PACKAGE_VERSION := $(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' gateway/__init__.py)
# The release workflow gives the tag's.
VERSION := $(PACKAGE_VERSION)

# .ci/install-tools puts Node 22, Helm and Kubernetes here.
export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: help demo quick test pods lint docs wheel dist same-version dev peers pins
.DELETE_ON_ERROR:

help: ## List the targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 10

demo: $(VENV)/.runtime ## Show an approval crossing the gateway
	@$(BIN)/mcp-era-gateway demo

quick: dev ## Run the unit and in-process tests, in under a minute
	$(BIN)/python -m pytest tests/unit tests/behaviour tests/repository -m "not slow" $(PYTEST_ARGS)

test: dev peers ## Run all the tests
	$(BIN)/python -m pytest $(PYTEST_ARGS)

pods: dev .peers/mcp1/.installed ## Run the chart in real pods, in a virtual machine (needs root and qemu)
	$(BIN)/python -m pytest tests/pods --exitfirst --capture=no --verbose

lint: dev ## Check style, types and imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: dev ## Rewrite the generated pages of the manual
	$(BIN)/python -m tests.repository.docs.losses_reference > docs/compatibility.md
	$(BIN)/python -m tests.repository.docs.settings_reference > docs/settings.md

wheel: dev ## Build the wheel and the source archive in dist/python
	rm -rf $(DIST)/python
	$(BIN)/python -m build --outdir $(DIST)/python

dist: same-version wheel ## Build the wheel, the source archive and the chart of a release (needs helm)
	rm -rf $(DIST)/chart
	helm package $(CHART) --destination $(DIST)/chart

same-version:
	@test '$(PACKAGE_VERSION)' = '$(VERSION)' \
	  && grep -qxF 'version: $(VERSION)' $(CHART)/Chart.yaml && grep -qxF 'appVersion: "$(VERSION)"' $(CHART)/Chart.yaml \
	  || { echo 'The versions in gateway/__init__.py and $(CHART)/Chart.yaml must all be $(VERSION).' >&2; exit 1; }

dev: $(VENV)/.$(PINS) ## Install the gateway, its extras and the development tools in .venv

peers: .peers/mcp1/.installed .peers/cao/.installed .peers/agents/.installed .peers/fastmcp/.installed ## Install the SDKs and servers that the tests talk to
peers: .peers/word/.installed .peers/sqlite/.installed .peers/installers/.installed
ifneq ($(shell PATH="$(PATH)"; command -v npm),)
peers: $(NODE_PEERS)/node_modules/.installed $(NPM_PEERS:%=.peers/%/.installed)
endif

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime $(VENV)/.dev $(VENV)/.lowest: $(VENV)/.%: requirements/%.txt pyproject.toml | $(BIN)/python
	$(BIN)/python $(PIP_INSTALL) --requirement $< --editable .
	@touch $@

# Each Python peer has its own environment, because their versions of the SDK conflict.
.peers/%/.installed: requirements/peer-%.txt | $(BIN)/python
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/python $(PIP_INSTALL) --requirement $<
	@touch $@

$(NODE_PEERS)/node_modules/.installed: $(NODE_PEERS)/package.json $(NODE_PEERS)/package-lock.json
	cd $(NODE_PEERS) && npm ci
	@touch $@

$(NPM_PEERS:%=.peers/%/.installed): .peers/%/.installed: tests/peers/%/package.json tests/peers/%/package-lock.json
	mkdir -p $(@D) && cp $^ $(<D)/.npmrc $(@D) && cd $(@D) && npm ci
	@touch $@

# Existing pins stay where they still fit. To move them: make pins PIN_ARGS=--upgrade
COMPILE := uv pip compile --quiet --universal --python-version 3.11 --custom-compile-command "make pins" $(PIN_ARGS)
# The lowest versions do not fit every Python, so they are pinned for 3.11 alone.
COMPILE_HERE := $(filter-out --universal,$(COMPILE))
EXTRAS := --extra redis --extra otel

pins: ## Rewrite the pinned dependencies (needs uv and npm)
	$(COMPILE) pyproject.toml $(EXTRAS) --group dev --output-file requirements/dev.txt
	$(COMPILE) pyproject.toml $(EXTRAS) --constraint requirements/dev.txt --no-annotate --output-file requirements/extras.txt
	$(COMPILE) pyproject.toml --constraint requirements/dev.txt --no-annotate --output-file requirements/runtime.txt
	$(COMPILE_HERE) pyproject.toml $(EXTRAS) --resolution lowest-direct --no-deps --no-header --no-annotate \
	  | $(COMPILE_HERE) pyproject.toml $(EXTRAS) --group dev --constraint - --no-annotate --output-file requirements/lowest.txt
	for peer in requirements/*.in; do $(COMPILE) $$peer --output-file $${peer%.in}.txt || exit; done
	for peer in node $(NPM_PEERS); do (cd tests/peers/$$peer && npm install --package-lock-only) || exit; done

-include benchmarks/*.mk
