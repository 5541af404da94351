/* Takes a Cortex-M4 from reset to main. Arguments, files and the exit code go by semihosting. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* From memory.ld. */
extern char data_start[], data_end[], data_in_flash[], bss_start[], bss_end[], stack_top[];

/* From newlib's semihosting library. */
void initialise_monitor_handles(void);
int _rename(const char *from, const char *to);

int main(int argc, char **argv);

#define CPACR (*(volatile uint32_t *)0xE000ED88) /* grants access to the coprocessors */
enum { SYS_GET_CMDLINE = 0x15, MAX_ARGUMENTS = 8, FAULTED = 70 };

/* Fills argv with the words of the host's command line, and returns their number. */
static int read_arguments(char **argv) {
  static char line[1024];
  struct { char *text; size_t size; } request = {line, sizeof line};
  register int operation __asm__("r0") = SYS_GET_CMDLINE;
  register void *parameters __asm__("r1") = &request;
  __asm__ volatile("bkpt 0xAB" : "+r"(operation) : "r"(parameters) : "memory");

  int argc = 0;
  for (char *word = strtok(line, " "); word && argc < MAX_ARGUMENTS; word = strtok(NULL, " "))
    argv[argc++] = word;
  return argc;
}

void reset(void) {
  CPACR |= 0xFu << 20; /* The FPU is off until now, and its first instruction would fault. */
  __asm__ volatile("dsb\n isb" ::: "memory");
  memcpy(data_start, data_in_flash, data_end - data_start);
  memset(bss_start, 0, bss_end - bss_start);

  static char *argv[MAX_ARGUMENTS + 1];
  initialise_monitor_handles();
  exit(main(read_arguments(argv), argv));
}

static void fault(void) {
  static const char message[] = "The processor has faulted.\n";
  write(STDERR_FILENO, message, sizeof message - 1);
  _exit(FAULTED);
}

/* Other faults become a HardFault while they are disabled, and no interrupt is enabled. */
__attribute__((section(".vectors"), used)) static const struct {
  char *stack;
  void (*reset)(void), (*nmi)(void), (*hard_fault)(void);
} vectors = {stack_top, reset, fault, fault};

/* newlib renames by making a link, which semihosting cannot do. Nor can it flush the host's disk. */
int rename(const char *from, const char *to) { return _rename(from, to); }

int fsync(int file) {
  (void)file;
  return 0;
}
