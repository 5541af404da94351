/* Transcribes WAV files block by block, by a CTC model that reads a waveform.
 *
 *   transcribe RATE ALPHABET FILE...
 *
 * The files hold one channel of 16-bit PCM at RATE Hz. Each step of the model gives one frame of
 * logits: that of the blank, and then one for each character of ALPHABET. A character is printed as
 * soon as it is heard, and each file has a line. Decoding is greedy. A file gets silence appended
 * up to a whole hop, which can give one more frame than the file alone.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kit.h"

#if KIT_LEARNS || KIT_LOOKS_AHEAD
#error "expected a model that neither learns nor looks ahead"
#endif

enum { FAILED = 64, BLANK = 0, PCM = 1 };

static kit_state state;

static void require(int holds, const char *subject, const char *message) {
  if (holds) return;
  fprintf(stderr, "%s: %s\n", subject, message ? message : strerror(errno));
  exit(FAILED);
}

static uint32_t read_number(FILE *file, int bytes, const char *path) {
  uint32_t value = 0;
  for (int i = 0; i < bytes; i++) { /* WAV is little-endian on every processor. */
    int byte = getc(file);
    require(byte != EOF, path, "expected a whole WAV file, but it ends early");
    value |= (uint32_t)byte << 8 * i;
  }
  return value;
}

/* Reads up to the first sample, and returns the number of samples. */
static uint32_t read_header(FILE *file, unsigned long rate, const char *path) {
  char tag[12];
  int has_format = 0;
  require(fread(tag, 12, 1, file) && !memcmp(tag, "RIFF", 4) && !memcmp(tag + 8, "WAVE", 4), path,
          "expected a WAV file");
  for (;;) {
    require(fread(tag, 4, 1, file), path, "expected a WAV file with a format and then samples");
    uint32_t size = read_number(file, 4, path);
    if (has_format && !memcmp(tag, "data", 4)) return size / 2;
    if (size >= 16 && !memcmp(tag, "fmt ", 4)) {
      unsigned long format = read_number(file, 2, path), channels = read_number(file, 2, path);
      unsigned long hertz = read_number(file, 4, path);
      read_number(file, 4, path); /* the bytes in a second */
      read_number(file, 2, path); /* and in a time step */
      unsigned long bits = read_number(file, 2, path);
      char message[200];
      snprintf(message, sizeof message,
               "expected 1 channel of 16-bit PCM (format 1) at %lu Hz, but received %lu of %lu-bit "
               "format %lu at %lu Hz. Convert the file", rate, channels, bits, format, hertz);
      require(format == PCM && channels == 1 && bits == 16 && hertz == rate, path, message);
      has_format = 1;
      size -= 16;
    }
    if (size % 2) read_number(file, 1, path); /* Chunks are padded to an even size. */
    while (size--) read_number(file, 1, path);
  }
}

static void transcribe(const char *path, unsigned long rate, const char *alphabet) {
  static KIT_INPUT_TYPE block[KIT_INPUTS];
  static KIT_OUTPUT_TYPE logits[KIT_OUTPUTS];
  FILE *file = fopen(path, "rb");
  require(file != NULL, path, NULL);
  int previous = BLANK;
  kit_reset(&state);
  for (uint32_t left = read_header(file, rate, path); left;) {
    memset(block, 0, sizeof block); /* Silence fills the last block. */
    for (int i = 0; i < KIT_INPUTS && left; i++, left--) {
      long sample = (long)read_number(file, 2, path);
      block[i] = (KIT_INPUT_TYPE)(sample < 32768 ? sample : sample - 65536) / 32768;
    }
    int status = kit_step(&state, block, NULL, logits);
    require(!status, path, kit_status_text(status));

    int best = BLANK; /* It also wins among the zeros of a warm-up. */
    for (int i = 1; i < KIT_OUTPUTS; i++)
      if (logits[i] > logits[best]) best = i;
    if (best != BLANK && best != previous) {
      putchar(alphabet[best - 1]);
      fflush(stdout);
    }
    previous = best;
  }
  putchar('\n');
  fclose(file);
}

int main(int argc, char **argv) {
  require(argc > 3 && atol(argv[1]) > 0, "usage", "transcribe RATE ALPHABET FILE...");
  require(strlen(argv[2]) == KIT_OUTPUTS - 1, argv[2],
          "expected a character for each logit of a step but the first, which is the blank");
  for (int i = 3; i < argc; i++) transcribe(argv[i], (unsigned long)atol(argv[1]), argv[2]);
  return 0;
}
