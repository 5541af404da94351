# Builds run.c for this computer:
#
#   make -f export/c/Makefile MODEL=out/spotter

BUILD ?= build/c
CFLAGS ?= -O3
include $(dir $(lastword $(MAKEFILE_LIST)))kit.mk

all: $(BUILD)/run

$(BUILD)/run: $(KIT)run.c $(GENERATED)
	$(CC) $(COMMON_FLAGS) $(CFLAGS) $(filter %.c,$^) -o $@ -lm
