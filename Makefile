PYTHON ?= python3

.PHONY: demo test test-gpu lint bench trials clean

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

bench: .venv/benchmarks
	.venv/bin/python -m compileall -q adump  # whole commands are timed
	for name in interp capture operators compare 'msprobe --msprobe .venv/msprobe' trials cluster report runtime readers \
		torch_models; \
		do .venv/bin/python -m benchmarks.$$name || exit; done

trials: .venv/benchmarks
	for name in explain 'bugs first' 'bugs second' onnx_nodes op_db onnx_optimised interrupts \
		two_programs precision compiled triton_kernels shrink; \
		do .venv/bin/python -m benchmarks.$$name || exit; done
	for corpus in $(basename $(notdir $(wildcard benchmarks/port_corpus*.py))); \
		do .venv/bin/python -m benchmarks.port_bugs benchmarks.$$corpus --mended || exit; done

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

# msprobe patches PyTorch, so it lies where only its own benchmark finds it.
.venv/benchmarks: .venv/installed
	.venv/bin/pip install --quiet --editable '.[bench]'
	.venv/bin/pip install --quiet --upgrade --no-deps --target .venv/msprobe \
		mindstudio-probe einops openpyxl et_xmlfile pytz tensorboard absl-py
	touch $@
