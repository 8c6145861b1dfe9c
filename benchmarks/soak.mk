# Options for the soak, for example: make soak SOAK_ARGS="--replicas --calls 5000 --seed 7"
SOAK_ARGS ?=
# Each part's result is kept here, so a run that was stopped goes on where it was. Empty it for a new run.
SOAK_RESULTS ?= build/soak
SOAK_PARTS = $(foreach seed,$(shell seq 20),$(SOAK_RESULTS)/part-$(seed).json)

.PHONY: soak soak-million

soak: dev ## Drive 100,000 calls with faults through the gateway (Linux)
	$(BIN)/python -m benchmarks.soak $(SOAK_ARGS)

soak-million: $(SOAK_PARTS) | dev ## Drive 1,000,000 calls with faults through three replicas, in 20 parts (Linux)
	$(BIN)/python -m benchmarks.soak --add-up $(SOAK_PARTS)

$(SOAK_RESULTS)/part-%.json: | dev
	$(BIN)/python -m benchmarks.soak --replicas --calls 50000 --seed $* --result $@
