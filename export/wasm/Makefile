# Builds model.wasm with Zig's compiler, and puts the module and the page beside it:
#
#   make -f export/wasm/Makefile MODEL=out/spotter
#
# PYTHON names the Python that has ziglang. CFLAGS=-O3 leaves out WebAssembly's SIMD.

HERE := $(dir $(lastword $(MAKEFILE_LIST)))
BUILD ?= build/wasm
PYTHON ?= python3
CFLAGS ?= -O3 -msimd128
# The generated header says how much of it a step takes.
STACK_SIZE ?= 1048576
include $(HERE)../c/kit.mk

all: $(BUILD)/model.wasm $(BUILD)/stream.mjs $(BUILD)/run.mjs $(BUILD)/index.html

# WASI is the target only for its libm. The result imports nothing.
$(BUILD)/model.wasm: $(HERE)bindings.c $(GENERATED)
	$(PYTHON) -m ziglang cc --target=wasm32-wasi -mexec-model=reactor $(COMMON_FLAGS) $(CFLAGS) \
	  $(filter %.c,$^) -o $@ -s -Wl,-z,stack-size=$(STACK_SIZE)

$(BUILD)/%: $(HERE)% | $(BUILD)/kit.h
	cp $< $@
