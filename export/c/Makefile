# Builds run.c, or transcribe.c, for this computer:
#
#   make -f export/c/Makefile MODEL=out/spotter
#   make -f export/c/Makefile MODEL=out/digits PROGRAM=transcribe

BUILD ?= build/c
CFLAGS ?= -O3
PROGRAM = run
include $(dir $(lastword $(MAKEFILE_LIST)))kit.mk

all: $(BUILD)/$(PROGRAM)

$(BUILD)/$(PROGRAM): $(KIT)$(PROGRAM).c $(GENERATED)
	$(CC) $(COMMON_FLAGS) $(CFLAGS) $(filter %.c,$^) -o $@ -lm
