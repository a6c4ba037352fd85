bench: $(VENV)/.dev services bytecode
	$(BIN)/python -m benchmarks $(ONLY)
