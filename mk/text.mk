# The program through which Python tests reach the tokenizer and the grammars without a model.

TEXT_DRIVER := $(BUILD)/tests/text_driver

$(TEXT_DRIVER): $(call objects_of,tests/drivers/text.c tests/support/grammar_walk.c) $(LIBRARY)
	$(call link)

.PHONY: test-text
test-text: $(TEXT_DRIVER) $(VENV)/test.installed ## test grammars against jsonschema and Pydantic, and published tokenizers
	$(Q)TOKAMAK_TEXT_DRIVER=$(abspath $(TEXT_DRIVER)) $(PYTEST) tests/text
