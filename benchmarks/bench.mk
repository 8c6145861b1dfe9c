# Options for the benchmark, for example: make bench BENCH_ARGS="small large --turns 3"
BENCH_ARGS ?=

BENCH_NODE := benchmarks/bench/node

.PHONY: bench bench-pins

bench: dev .peers/fastmcp/.installed ## Measure the gateway beside a bare relay and other proxies (Linux)
	@$(BIN)/python -m benchmarks.bench $(BENCH_ARGS)

ifneq ($(shell PATH="$(PATH)"; command -v npm),)
bench: $(BENCH_NODE)/node_modules/.installed
endif

$(BENCH_NODE)/node_modules/.installed: $(BENCH_NODE)/package.json $(BENCH_NODE)/package-lock.json
	cd $(BENCH_NODE) && npm ci
	@touch $@

pins: bench-pins

bench-pins:
	cd $(BENCH_NODE) && npm install --package-lock-only
