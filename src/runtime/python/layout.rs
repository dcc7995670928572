//! Where a version of CPython keeps each field. `layouts.txt` has a row for each field and a column
//! for each version. From 3.13 on, most cells only say where the interpreter's own table has it.

use crate::runtime::memory::Blocks;

const TABLE: &str = include_str!("layouts.txt");
/// No structure of the interpreter is this large, so a larger offset is damage.
const MAX_OFFSET: u64 = 1 << 20;

macro_rules! layout {
    ($($field:ident)*) => {
        /// A field that the version does not have is 0.
        pub struct Layout {
            /// The 12 of 3.12.
            pub minor: u8,
            $(pub $field: u64,)*
        }

        impl Layout {
            fn with_cells(minor: u8, cell: impl Fn(&str) -> Option<u64>) -> Option<Layout> {
                Some(Layout { minor, $($field: cell(stringify!($field))?,)* })
            }
        }
    };
}

layout! {
    interpreters interpreter_next interpreter_states interpreter_modules
    gil gil_size gil_holder gil_locked
    state_next state_interpreter state_thread state_frame state_cframe cframe_previous
    frame_previous frame_code frame_instruction frame_globals frame_slots frame_top frame_owner
    frame_is_entry frame_blocks frame_block_count frame_code_copy
    generator_frame generator_state state_executing
    code_name code_file code_first_line code_lines code_bytes code_copies code_handlers code_flags
    code_first_traceable code_arguments code_keywords code_variables code_cells code_free
    return_value return_constant
    object_header object_type type_name type_flags type_size type_dict_offset type_shared_keys
    method_self string_state string_kind_bit string_ascii string_wide bytes_data tuple_items
    list_items set_mask set_table
    dict_keys dict_values dict_before_object keys_count keys_indices keys_size keys_kind
    values_items
}

impl Layout {
    /// `runtime` is the address of `_PyRuntime`. `None` for a version that has no column, or an
    /// interpreter whose table cannot be read.
    pub fn of(minor: u8, is_free_threaded: bool, runtime: u64, memory: &Blocks) -> Option<Layout> {
        let version = format!("3.{minor}{}", if is_free_threaded { "t" } else { "" });
        let column = row("version")?.position(|heading| heading == version)?;

        let cell = |name: &str| {
            let text = row(name)?.nth(column)?;
            let offset = match text.strip_prefix('@') {
                Some(slot) => memory.u64(runtime, slot.parse().ok()?)?,
                None if text == "-" => 0,
                None => text.parse().ok()?,
            };
            (offset < MAX_OFFSET).then_some(offset)
        };
        Layout::with_cells(minor, cell)
    }
}

/// The cells of the row with this name.
fn row(name: &str) -> Option<impl Iterator<Item = &'static str>> {
    let mut rows = TABLE.lines().map(str::split_ascii_whitespace);
    rows.find_map(|mut cells| (cells.next() == Some(name)).then_some(cells))
}
