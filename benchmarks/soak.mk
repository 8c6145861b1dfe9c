# Options for the soak, for example: make soak SOAK_ARGS="--calls 5000 --seed 7"
SOAK_ARGS ?=

.PHONY: soak

soak: dev ## Drive 100,000 calls with faults through the gateway (Linux)
	$(BIN)/python -m benchmarks.soak $(SOAK_ARGS)
