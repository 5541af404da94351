/* Runs generated code over files of raw values, and keeps its state across restarts.
 *
 *   run STATE INPUTS OUTPUTS            a stream
 *   run STATE INPUTS TARGETS OUTPUTS    a learner
 *
 * It goes on from STATE if that exists, and writes it anew. If the code refuses a hop, the run ends
 * before that hop, and the status is the exit code. Any other failure leaves STATE as it was. A
 * wrong command, or a file that is missing or has the wrong length, gives the exit code 64.
 */
#define _POSIX_C_SOURCE 200809L /* for fsync */

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "kit.h"

enum { FAILED = 64 }; /* an exit code that is no status */

/* A learner's state is too large for a small stack. */
static kit_state state;
static KIT_INPUT_TYPE input[KIT_INPUTS];
static KIT_TARGET_TYPE target[KIT_LEARNS ? KIT_TARGETS : 1];
static KIT_OUTPUT_TYPE output[KIT_OUTPUTS];

static void require(int holds, const char *subject, const char *message) {
  if (holds) return;
  fprintf(stderr, "%s: %s\n", subject, message ? message : strerror(errno));
  exit(FAILED);
}

static FILE *open_file(const char *path, const char *mode) {
  FILE *file = fopen(path, mode);
  require(file != NULL, path, NULL);
  return file;
}

/* Returns 0 at the end of the file. */
static int read_hop(void *values, size_t size, FILE *file, const char *path) {
  size_t count = fread(values, 1, size, file);
  require(!ferror(file), path, NULL);
  require(count == 0 || count == size, path, "expected a whole number of hops");
  return count != 0;
}

static int start(const char *path) {
  FILE *file = fopen(path, "rb");
  if (!file) {
    require(errno == ENOENT, path, NULL);
    kit_reset(&state);
    return 0;
  }
  size_t size = fread(&state, 1, KIT_STORED_BYTES, file);
  fclose(file);
  return kit_restore(&state, &state, size); /* In place, it needs no second buffer. */
}

/* A kill or a power cut leaves the old state or the new one, whole. */
static void store(const char *path) {
  char draft[FILENAME_MAX];
  require(snprintf(draft, sizeof draft, "%s.part", path) < FILENAME_MAX, path, "too long a name");
  FILE *file = open_file(draft, "wb");
  require(fwrite(&state, KIT_STORED_BYTES, 1, file) == 1 && !fflush(file), draft, NULL);
  require(!fsync(fileno(file)) && !fclose(file) && !rename(draft, path), draft, NULL);
}

int main(int argc, char **argv) {
  require(argc == 4 + KIT_LEARNS, "usage",
          KIT_LEARNS ? "run STATE INPUTS TARGETS OUTPUTS" : "run STATE INPUTS OUTPUTS");
  const char *state_path = argv[1], *output_path = argv[argc - 1];
  int status = start(state_path);
  if (status) {
    fprintf(stderr, "%s: status %d, %s\n", state_path, status, kit_status_text(status));
    return status;
  }

  FILE *inputs = open_file(argv[2], "rb");
  FILE *targets = KIT_LEARNS ? open_file(argv[3], "rb") : NULL;
  FILE *outputs = open_file(output_path, "wb");
  for (unsigned long hop = 0;; hop++) {
    int more = read_hop(input, sizeof input, inputs, argv[2]);
    if (targets) {
      require(read_hop(target, sizeof target, targets, argv[3]) == more, argv[3],
              "expected as many hops as the inputs have");
    }
    if (!more) break;
    status = kit_step(&state, input, target, output);
    if (status) {
      fprintf(stderr, "hop %lu: status %d, %s\n", hop, status, kit_status_text(status));
      break;
    }
    require(fwrite(output, sizeof output, 1, outputs) == 1, output_path, NULL);
  }
  require(!fclose(outputs), output_path, NULL);
  store(state_path);
  return status;
}
