/* What stream.mjs calls. An instance of the module holds one state, and the arrays of one hop. */
#include "kit.h"

#define EXPORT(name) __attribute__((export_name(#name)))
#define QUOTED(text) #text
#define NAME_OF(type) QUOTED(type)

static kit_state state;
static KIT_INPUT_TYPE input[KIT_INPUTS];
static KIT_TARGET_TYPE target[KIT_LEARNS ? KIT_TARGETS : 1];
static KIT_OUTPUT_TYPE output[KIT_OUTPUTS];
static uint8_t to_restore[KIT_STORED_BYTES];

/* JavaScript reads each row as three 32-bit words. */
static const struct { const char *type; void *values; size_t length; } arrays[] = {
    {NAME_OF(KIT_INPUT_TYPE), input, KIT_INPUTS},
    {NAME_OF(KIT_TARGET_TYPE), target, KIT_TARGETS},
    {NAME_OF(KIT_OUTPUT_TYPE), output, KIT_OUTPUTS},
    {"uint8_t", &state, KIT_STORED_BYTES},
    {"uint8_t", to_restore, KIT_STORED_BYTES},
};

EXPORT(array) const void *wasm_array(int index) { return &arrays[index]; }
EXPORT(reset) void wasm_reset(void) { kit_reset(&state); }
EXPORT(step) int wasm_step(void) { return kit_step(&state, input, target, output); }
EXPORT(restore) int wasm_restore(size_t size) { return kit_restore(&state, to_restore, size); }
EXPORT(statusText) const char *wasm_status_text(int status) { return kit_status_text(status); }
