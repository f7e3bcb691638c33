/* The link fails if the program outgrows these. The stack comes first, so that an overflow leaves the RAM. */
MEMORY {
    FLASH (rx) : ORIGIN = 0, LENGTH = 128000
    RAM (rw) : ORIGIN = 0x20000000, LENGTH = 32000
}
ENTRY(reset)
SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text* .rodata*) } > FLASH
    .ARM.exidx : { *(.ARM.exidx*) } > FLASH
    .stack (NOLOAD) : { . += 2048; stack_top = .; } > RAM
    .data : { data_start = .; *(.data*) data_end = .; } > RAM AT > FLASH
    data_source = LOADADDR(.data);
    .bss : { bss_start = .; *(.bss* COMMON) bss_end = .; } > RAM
}
