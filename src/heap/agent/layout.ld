/* One read-only segment whose addresses are its file offsets, so that a plain copy of the file runs
   anywhere. */
ENTRY(rtop_command)

PHDRS {
    code PT_LOAD FILEHDR PHDRS FLAGS(5);
    note PT_NOTE FLAGS(4);
    frames PT_GNU_EH_FRAME FLAGS(4);
}

SECTIONS {
    HIDDEN(rtop_region = .);
    . = SIZEOF_HEADERS;
    .note.gnu.build-id : { *(.note.gnu.build-id) } :code :note
    .text : { *(.text .text.*) } :code
    .rodata : { *(.rodata .rodata.*) } :code
    .eh_frame_hdr : { *(.eh_frame_hdr) } :code :frames
    .eh_frame : { KEEP(*(.eh_frame)) } :code
    .rela.dyn : { *(.rela.*) } :code
    .data : { *(.data .data.* .bss .bss.*) } :code
    ASSERT(SIZEOF(.rela.dyn) == 0 && SIZEOF(.data) == 0,
           "the agent must need no relocation and have no data")
}
