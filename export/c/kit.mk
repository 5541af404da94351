# What the three projects share. MODEL is the path that `rb.export.to_c` was given.
ifndef MODEL
$(error Expected MODEL, such as MODEL=out/spotter for out/spotter.h and out/spotter.c)
endif

KIT := $(dir $(lastword $(MAKEFILE_LIST)))
GENERATED := $(BUILD)/kit.h $(MODEL).h $(MODEL).c
COMMON_FLAGS := -std=c99 -Wall -Wextra -fno-math-errno -fno-trapping-math -ffp-contract=fast -I$(BUILD)

.DEFAULT_GOAL := all
.PHONY: all always

# It is replaced only if it differs, so naming another model rebuilds and naming the same does not.
$(BUILD)/kit.h: $(MODEL).h always
	@mkdir -p $(BUILD)
	@awk -f $(KIT)kit.awk $(abspath $<) > $@.new
	@cmp -s $@.new $@ && rm $@.new || mv $@.new $@
