# Linters and formatters. FILES may name files and directories; it is the whole tree by default.

$(VENV)/lint.installed: scripts/requirements-lint.txt $(VENV)/test.installed
	$(Q)$(PYTHON) -m pip install -q -r $< && touch $@

.PHONY: python-tools lint lint-installed format
python-tools: $(VENV)/lint.installed $(VENV)/deploy.installed

lint: ## run clang-format, clang-tidy, ruff, mypy and shellcheck (FILES=)
	@scripts/deps.sh build lint
	@$(MAKE) lint-installed

lint-installed: $(VENV)/lint.installed
	@VENV='$(VENV)' CUDA_ROOT='$(CUDA_ROOT)' INCLUDE_FLAGS='$(INCLUDE_FLAGS) $(CUDA_INCLUDE_FLAGS)' \
		scripts/lint.sh $(FILES)

format: $(VENV)/lint.installed ## format the C and Python files (FILES=)
	git ls-files -co --exclude-standard $(FILES) | grep -E '\.(c|h|cpp|cu|cuh)$$' | xargs -r clang-format-22 -i
	git ls-files -co --exclude-standard $(FILES) | grep '\.py$$' | xargs -r $(VENV)/bin/ruff format --quiet
