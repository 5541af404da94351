# Builds ../c/run.c for a Cortex-M4 with an FPU, and runs it on QEMU's MPS2 board:
#
#   make -f export/cortex_m4/Makefile MODEL=out/spotter run FILES="state.bin inputs.bin outputs.bin"
#
# The target `size` prints the flash, the RAM and the stack. The board is given no network, so QEMU
# warns that its network card has no peer. QEMU says nothing of speed.

HERE := $(dir $(lastword $(MAKEFILE_LIST)))
BUILD ?= build/cortex_m4
CFLAGS ?= -Os
CPU := -mcpu=cortex-m4 -mthumb -mfpu=fpv4-sp-d16 -mfloat-abi=hard
include $(HERE)../c/kit.mk

.PHONY: run size

all: $(BUILD)/firmware.elf

$(BUILD)/model.o: $(GENERATED)
	arm-none-eabi-gcc $(CPU) $(COMMON_FLAGS) $(CFLAGS) -fstack-usage -c $(MODEL).c -o $@

# rdimon.specs has the C library reach the host's files by semihosting.
$(BUILD)/firmware.elf: $(HERE)startup.c $(KIT)run.c $(BUILD)/model.o $(HERE)memory.ld
	arm-none-eabi-gcc $(CPU) $(COMMON_FLAGS) $(CFLAGS) $(filter %.c %.o,$^) -o $@ -lm \
	  -T $(HERE)memory.ld -nostartfiles --specs=nano.specs --specs=rdimon.specs -Wl,--gc-sections

run: $(BUILD)/firmware.elf
	qemu-system-arm -M mps2-an386 -nic none -display none -monitor none -serial none \
	  -semihosting -kernel $< -append "$(FILES)"

# The generated code alone, the whole program, and the stack of each generated function.
size: $(BUILD)/firmware.elf
	arm-none-eabi-size $(BUILD)/model.o $<
	cat $(BUILD)/model.su
