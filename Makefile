PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
HDL_PROGRAMS := iverilog verilator g++ yosys nextpnr-ice40 icepack
HDL_PACKAGES := iverilog verilator g++ yosys nextpnr-ice40 fpga-icestorm fpga-icestorm-chipdb
ON_NEW_NATS = server=$$($(BIN)/python tests/support/programs/nats_releases.py) && REFAB_NATS_SERVER=$$server $(BIN)/pytest -n 4 --dist loadfile
BUS_TESTS := $(patsubst %,tests/integration/security/test_%.py,bus_rights restricted_reading credential_upgrade hosts tls) \
	$(patsubst %,tests/integration/resilience/test_%.py,local_bus pausing_reader responder)

# Tests start hundreds of Python processes, and without cached bytecode each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help setup demo demo-hdl hdl-tools test-fast test test-heavy test-dashboard test-dashboard-tls test-hdl test-hardware-tools test-deploy test-containers test-packages test-api test-new-nats test-new-nats-bus test-tools test-slurm-clients test-slurm test-htcondor test-mpi chaos deploy upgrade backup restore fuzz bench check fmt docs interfaces fixtures lock

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' $(MAKEFILE_LIST)

setup: $(INSTALLED) ## Install Refab and its pinned tools in .venv

demo: setup ## Run the example workload on a throwaway cluster
	$(BIN)/refab demo

demo-hdl: setup hdl-tools ## Take two designs from Verilog to checked results on a simulated FPGA
	$(BIN)/python -m refab_cli.demo.hdl examples/hdl

hdl-tools: ## Install Debian's HDL tools if some are missing, which needs root or sudo
	@for program in $(HDL_PROGRAMS); do command -v $$program >/dev/null || missing="$$missing $$program"; done; \
	test -z "$$missing" || { \
		echo "Missing:$$missing. Installing Debian's packages $(HDL_PACKAGES)." >&2; \
		sudo=$$(test "$$(id -u)" = 0 || echo sudo); \
		$$sudo apt-get update -qq && \
		$$sudo env DEBIAN_FRONTEND=noninteractive apt-get install --yes -qq --no-install-recommends $(HDL_PACKAGES); }

test-fast: setup ## Run the unit and decision tests, which need no server; ARGS goes to pytest
	$(BIN)/pytest -n 2 --dist loadfile --fast libs services apps $(ARGS)

test: setup ## Run the unit, decision and integration tests; ARGS goes to pytest
	$(BIN)/pytest -n 4 --dist loadfile --no-loadscope-reorder -m 'not heavy' $(ARGS)

test-heavy: setup ## Run the long simulations, and the tests that crash, restore or upgrade a cluster
	$(BIN)/pytest -n 4 --dist loadfile -m heavy $(ARGS)

test-dashboard: test-dashboard-tls ## Test the dashboard in a browser, on real clusters with real faults, on both databases
	$(BIN)/pytest -n 2 --dist loadfile tests/dashboard $(ARGS)

test-dashboard-tls: setup ## Run only the half of test-dashboard that uses PostgreSQL and TLS
	$(BIN)/pytest -n 2 --dist loadfile tests/dashboard --postgres-tls $(ARGS)

test-hdl: setup hdl-tools ## Test image builds and the simulated driver with the real HDL tools
	$(BIN)/pytest -n 2 --dist loadfile --timeout 900 tests/hdl $(ARGS)

test-hardware-tools: setup ## Test the drivers against Debian's openFPGALoader and XRT, without a card
	$(BIN)/pytest --timeout 900 tests/hardware_tools $(ARGS)

test-deploy: setup ## Check the Compose files, the systemd unit and the doctor without a container engine
	$(BIN)/pytest --timeout 900 tests/deployment $(ARGS)

ON_TESTCONTAINERS := $(addprefix tests/integration/resilience/test_runtime.py::, \
	test_events_arrive_once_and_in_order_across_restarts test_what_the_bus_loses_is_published_again_causes_first \
	test_one_leader_at_a_time_and_a_deposed_one_cannot_commit test_migrations_make_the_declared_schema)

test-containers: setup ## Build the image and test the Compose deployment under Docker, or else under podman as root
	$(BIN)/python tests/containers/run.py -n 2 --dist loadfile --no-loadscope-reorder --timeout 900 \
		tests/containers $(ON_TESTCONTAINERS) $(ARGS)

test-packages: setup ## Build and use the Debian package, and test the Helm chart on a real API server; needs root
	$(BIN)/pytest -n 2 --dist loadfile --timeout 1200 tests/packages $(ARGS)

test-api: setup ## Send the HTTP API generated requests; SEED=N and EXAMPLES=N give others and more
	$(BIN)/pytest --timeout 3000 --capture no tests/api $(ARGS)

test-new-nats: setup ## Run all integration tests on NATS 2.15 or later, and the tests of upgrading to it
	$(ON_NEW_NATS) tests/new_nats tests/integration $(ARGS)

test-new-nats-bus: setup ## Run only the part of test-new-nats that is about the bus itself
	$(ON_NEW_NATS) tests/new_nats $(BUS_TESTS) $(ARGS)

test-tools: setup ## Test with MinIO, Apptainer, micromamba, Jupyter and tools for Slurm, which are slow to fetch
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt s3fs
	$(BIN)/pytest --timeout 900 tests/tools $(ARGS)

test-slurm-clients: setup ## Run only the part of test-tools with submitit, Hydra, Dask, Parsl, Snakemake and Toil
	$(BIN)/pytest --timeout 900 tests/tools/slurm_clients $(ARGS)

test-slurm: setup ## Test pools on a real Slurm from Debian; needs root
	$(BIN)/python tests/sites/isolated.py slurm $(ARGS)

test-htcondor: setup ## Test pools on a real HTCondor from Debian
	$(BIN)/python tests/sites/isolated.py htcondor $(ARGS)

test-mpi: setup ## Run MPI and PyTorch on workers in separate network namespaces; needs root and micromamba
	$(BIN)/python tests/sites/isolated.py mpi_and_pytorch $(ARGS)

chaos: setup ## Run seeded faults on real processes under load; ARGS=--help lists the options
	PYTHONPATH=tests $(BIN)/python -m chaos $(ARGS)

deploy: setup ## Write secrets and start Refab under Docker Compose; ARGS=--help lists the options
	$(BIN)/refab deploy $(ARGS)

upgrade: setup ## Move the running Compose deployment to this checkout's release, one container at a time
	$(BIN)/refab upgrade $(ARGS)

# Without --no-deps, Compose would replace the running database and bus if their settings had changed.
backup: ## Back up the running Compose deployment to FILE
	@test -n "$(FILE)" || { echo 'Name the file: make backup FILE=refab.backup' >&2; exit 2; }
	@test ! -e "$(FILE)" || { echo "$(FILE) exists; name another file" >&2; exit 1; }
	@umask 077 && docker compose run --rm --no-deps -T tools backup - $(ARGS) < /dev/null > "$(FILE).part" && gzip -t < "$(FILE).part" \
		&& mv "$(FILE).part" "$(FILE)" || { rm -f "$(FILE).part"; exit 1; }
	@echo "Saved it as $(FILE). Keep a copy of .env and deploy/secrets too, which a backup does not hold."

# The .env and the PostgreSQL volume of the first release lack the gateway's password and database, so this adds them.
restore: ## Replace the Compose deployment's state with the backup in FILE
	@test -f "$(FILE)" || { echo 'Name the backup: make restore FILE=refab.backup' >&2; exit 2; }
	@gzip -t < "$(FILE)" || { echo "$(FILE) is not a whole backup; nothing was stopped" >&2; exit 2; }
	grep -qs REFAB_DEPLOY_GATEWAY_PASSWORD .env || $(MAKE) deploy ARGS=--no-start
	docker compose build
	docker compose stop $$(docker compose config --services | grep -v -e '^nats' -e '^postgres$$')
	docker compose up --wait --wait-timeout 600 $$(docker compose config --services | grep -e '^nats' -e '^postgres$$')
	docker compose exec -T postgres sh -ec 'psql -X -q -v ON_ERROR_STOP=1 -U postgres -f /docker-entrypoint-initdb.d/roles.sql'
	docker compose run --rm --no-deps -T tools restore - --force < "$(FILE)"
	docker compose up --wait --wait-timeout 600

fuzz: setup ## Give the parsers many more examples than `make test` does
	$(BIN)/pytest --timeout 3600 --hypothesis-profile thorough tests/parsers $(ARGS)

bench: setup ## Measure Refab beside other schedulers; ARGS=--help lists the options
	$(BIN)/python -m benchmarks $(ARGS)

check: setup ## Check style, types and import boundaries
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

fmt: setup ## Fix what ruff can, and format
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: setup ## Generate the manual's reference tables, the table of job flags, and the stub of the client's keywords
	for script in tools/generate_docs/*.py; do $(BIN)/python $$script || exit 1; done

interfaces: setup ## Record additions to the public interfaces
	$(BIN)/python tests/compatibility/snapshots.py $(ARGS)

fixtures: setup ## Keep a home, a backup and an export of a new format
	$(BIN)/python tests/compatibility/make_fixtures.py $(ARGS)

lock: | $(BIN)/pip ## Write constraints.txt anew; ARGS=--upgrade moves the pins forward
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-annotate \
		--custom-compile-command 'make lock' --output-file constraints.txt $(ARGS) pyproject.toml

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
	@touch $@

# Debian and Ubuntu ship Python without ensurepip. There, pip comes from the system's package, which needs no root.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo 'Refab needs Python 3.11 or later. Name one like this: make PYTHON=python3.12' >&2; exit 1; }
	$(PYTHON) -m venv --without-pip $(VENV)
	@$(BIN)/python -m ensurepip --default-pip >/dev/null 2>&1 || \
		PYTHONPATH=apps/ops:libs/common $(BIN)/python deploy/bootstrap_pip.py
