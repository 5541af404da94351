# Builds run.c, or transcribe.c, for this computer:
#
#   make -f export/c/Makefile MODEL=out/spotter
#   make -f export/c/Makefile MODEL=out/digits transcribe

BUILD ?= build/c
CFLAGS ?= -O3
include $(dir $(lastword $(MAKEFILE_LIST)))kit.mk

.PHONY: transcribe
all: $(BUILD)/run
transcribe: $(BUILD)/transcribe

$(BUILD)/run $(BUILD)/transcribe: $(BUILD)/%: $(KIT)%.c $(GENERATED)
	$(CC) $(COMMON_FLAGS) $(CFLAGS) $(filter %.c,$^) -o $@ -lm
