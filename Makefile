PYTHON ?= python3
UV ?= $(or $(shell command -v uv),.tools/bin/uv)
export UV
BIN := .venv/bin
# Only llama_installer installs llama-cpp-python, so no sync replaces the build that it chose.
SYNC := $(UV) sync --locked --inexact --no-install-package llama-cpp-python
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
AGENTS := @anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.3 opencode-ai@1.19.5

.PHONY: install install-client demo test test-gpu test-rpc-gpu test-packaging test-ray test-agents lint bench chaos

# uv's cache is tried first, offline. Behind a package mirror that sends no ETag, an online sync
# would download every package again for every clone.
install: | $(UV)
	@$(SYNC) --offline 2>/dev/null || $(SYNC)
	@$(BIN)/python -u -m llama_installer >&2
	@$(BIN)/python -m compileall -q protocol client engine

install-client: | $(UV)
	$(SYNC) --no-dev

.tools/bin/uv:
	@$(PYTHON) -m venv .tools
	@.tools/bin/pip install --quiet uv >&2

demo: install
	@$(BIN)/stoker run $(DEMO_MODEL) "Why is the sky blue?" --temperature 0 --max-tokens 200 </dev/null

test: install
	$(BIN)/pytest --numprocesses 3 --dist loadfile

test-gpu: install
	$(BIN)/pytest -m gpu

test-rpc-gpu: install
	$(BIN)/pytest -m rpc_gpu tests/engine/backend/test_rpc_gpu.py

test-packaging: install
	@$(SYNC) --group packaging
	$(BIN)/pytest -m packaging --numprocesses 2 --dist loadgroup tests/client/bundling/test_packaging.py

test-ray: install
	@$(SYNC) --group ray
	$(BIN)/pytest -m ray tests/client/cluster/test_ray.py

test-agents: install
	@mkdir -p .tools/agents
	npm install --prefix .tools/agents --save-exact --no-audit --no-fund $(AGENTS)
	PATH="$(CURDIR)/.tools/agents/node_modules/.bin:$$PATH" $(BIN)/pytest -m agents -rP tests/end_to_end/test_agents.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	for each in linux darwin win32; do $(BIN)/mypy --platform $$each --cache-dir .mypy_cache/$$each || exit; done
	$(BIN)/lint-imports

bench: install
	@$(SYNC) --group bench --group ray
	for each in race host throughput gateway sharing recovery suspension side_work gui ingress scale offload; do $(BIN)/python -m bench.$$each || exit; done

chaos: install
	$(BIN)/python -m bench.chaos
	$(BIN)/python -m bench.soak
