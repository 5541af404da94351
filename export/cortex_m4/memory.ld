/* The MPS2 board with the AN386 image. For another chip, change the two regions. */
MEMORY {
  FLASH (rx) : ORIGIN = 0x00000000, LENGTH = 4M
  RAM (rw) : ORIGIN = 0x20000000, LENGTH = 4M
}

/* The generated header says how much of it a step takes. */
STACK_SIZE = 64K;

ENTRY(reset)

SECTIONS {
  .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > FLASH
  .ARM.exidx : { *(.ARM.exidx*) } > FLASH

  .data : ALIGN(8) { data_start = .; *(.data*) data_end = .; } > RAM AT > FLASH
  data_in_flash = LOADADDR(.data);
  .bss (NOLOAD) : ALIGN(8) { bss_start = .; *(.bss*) *(COMMON) bss_end = .; } > RAM

  /* The heap, which only stdio uses, grows up from `end`. The stack grows down to meet it. */
  end = ALIGN(8);
  stack_top = ORIGIN(RAM) + LENGTH(RAM);
  ASSERT(end + STACK_SIZE <= stack_top, "The state and the stack do not fit in RAM.")
}
