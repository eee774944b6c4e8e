PYTHON ?= python3

.PHONY: demo test test-gpu lint bench clean

demo: .venv-demo/installed
	.venv-demo/bin/adump demo
	@echo; echo "To have the adump command: source .venv-demo/bin/activate"

test: .venv/installed
	.venv/bin/python -m compileall -q adump  # the tests start many processes
	.venv/bin/pytest -n 2 --dist worksteal

test-gpu: .venv/installed
	.venv/bin/pytest tests/gpu

lint: .venv/installed
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

bench: .venv/installed
	.venv/bin/pip install --quiet --editable '.[bench]'
	for name in interp capture operators compare explain trials cluster report runtime readers torch_models onnx_nodes op_db \
		onnx_optimised interrupts two_programs port_bugs 'port_bugs benchmarks.port_corpus_second' precision compiled triton_kernels shrink 'bugs first' 'bugs second'; \
		do .venv/bin/python -m benchmarks.$$name || exit; done

clean:
	rm -rf .venv .venv-demo

# The demo has an environment of its own, so that it need not wait for PyTorch.
.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable '.[dev]'
	touch $@
