// Prints where one version of CPython keeps what src/runtime/python reads: a name and a number on each line.
// "@N" means that the number is at offset N of the interpreter's own table, and "-" that there is no such field.
#define Py_BUILD_CORE 1
#include <Python.h>
#include <stddef.h>
#define V PY_MINOR_VERSION

#include <frameobject.h>
#include <opcode.h>
#include <internal/pycore_pystate.h>
#if V >= 9
#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>
#endif
#if V >= 11
#include <internal/pycore_dict.h>
#include <internal/pycore_frame.h>
#include <internal/pycore_moduleobject.h>
#include <internal/pycore_object.h>
typedef _PyInterpreterFrame Frame;
#else
typedef PyFrameObject Frame;
#endif
#if V >= 14
#include <internal/pycore_interpframe_structs.h>
#endif

#define NUMBER(name, value) printf(#name " %ld\n", (long)(value))
#define FIELD(name, type, member) NUMBER(name, offsetof(type, member))
#define SLOT(name, entry) printf(#name " @%zu\n", offsetof(_Py_DebugOffsets, entry))
#if V >= 13
#define LISTED(name, entry, value) SLOT(name, entry)
#else
#define LISTED(name, entry, value) NUMBER(name, value)
#endif

static void threads(void) {
    LISTED(interpreters, runtime_state.interpreters_head, offsetof(_PyRuntimeState, interpreters.head));
    LISTED(interpreter_next, interpreter_state.next, offsetof(PyInterpreterState, next));
#if V >= 11
    LISTED(interpreter_states, interpreter_state.threads_head, offsetof(PyInterpreterState, threads.head));
#else
    FIELD(interpreter_states, PyInterpreterState, tstate_head);
#endif
#if V >= 12
    LISTED(interpreter_modules, interpreter_state.imports_modules, offsetof(PyInterpreterState, imports.modules));
    LISTED(gil, interpreter_state.ceval_gil, offsetof(PyInterpreterState, ceval.gil));
#else
    FIELD(interpreter_modules, PyInterpreterState, modules);
    FIELD(gil, _PyRuntimeState, ceval.gil);
#endif
    NUMBER(gil_size, sizeof(struct _gil_runtime_state));
    FIELD(gil_holder, struct _gil_runtime_state, last_holder);
    FIELD(gil_locked, struct _gil_runtime_state, locked);

    LISTED(state_next, thread_state.next, offsetof(PyThreadState, next));
    LISTED(state_interpreter, thread_state.interp, offsetof(PyThreadState, interp));
    LISTED(state_thread, thread_state.thread_id, offsetof(PyThreadState, thread_id));
#if V == 11 || V == 12
    FIELD(state_frame, _PyCFrame, current_frame);
    FIELD(state_cframe, PyThreadState, cframe);
    FIELD(cframe_previous, _PyCFrame, previous);
#else
    LISTED(state_frame, thread_state.current_frame, offsetof(PyThreadState, frame));
#endif
#if V == 10
    FIELD(state_cframe, PyThreadState, cframe);
    FIELD(cframe_previous, CFrame, previous);
#endif
}

static void frames(void) {
    FIELD(frame_globals, Frame, f_globals);
#if V >= 11
    LISTED(frame_previous, interpreter_frame.previous, offsetof(Frame, previous));
    LISTED(frame_code, interpreter_frame.executable, offsetof(Frame, f_code));
    LISTED(frame_instruction, interpreter_frame.instr_ptr, offsetof(Frame, prev_instr));
    LISTED(frame_slots, interpreter_frame.localsplus, offsetof(Frame, localsplus));
    LISTED(frame_owner, interpreter_frame.owner, offsetof(Frame, owner));
#else
    FIELD(frame_previous, Frame, f_back);
    FIELD(frame_code, Frame, f_code);
    FIELD(frame_instruction, Frame, f_lasti);
    FIELD(frame_slots, Frame, f_localsplus);
    FIELD(frame_blocks, Frame, f_blockstack);
    FIELD(frame_block_count, Frame, f_iblock);
#endif
#if V == 11
    FIELD(frame_is_entry, Frame, is_entry);
#endif
#if V >= 14
    SLOT(frame_top, interpreter_frame.stackpointer);
#elif V >= 11
    FIELD(frame_top, Frame, stacktop);
#elif V == 10
    FIELD(frame_top, Frame, f_stackdepth);
#else
    FIELD(frame_top, Frame, f_stacktop);
#endif
#if V >= 14 && defined Py_GIL_DISABLED
    SLOT(frame_code_copy, interpreter_frame.tlbc_index);
    SLOT(code_copies, code_object.co_tlbc);
#endif
#if V >= 14
    SLOT(generator_frame, gen_object.gi_iframe);
#elif V >= 11
    FIELD(generator_frame, PyGenObject, gi_iframe);
#else
    FIELD(generator_frame, PyGenObject, gi_frame);
#endif
#if V >= 11
    FIELD(generator_state, PyGenObject, gi_frame_state);
    NUMBER(state_executing, FRAME_EXECUTING);
#endif
}

static void code(void) {
    LISTED(code_file, code_object.filename, offsetof(PyCodeObject, co_filename));
    LISTED(code_first_line, code_object.firstlineno, offsetof(PyCodeObject, co_firstlineno));
    LISTED(code_arguments, code_object.argcount, offsetof(PyCodeObject, co_argcount));
    FIELD(code_keywords, PyCodeObject, co_kwonlyargcount);
    FIELD(code_flags, PyCodeObject, co_flags);
#if V >= 10
    LISTED(code_lines, code_object.linetable, offsetof(PyCodeObject, co_linetable));
#else
    FIELD(code_lines, PyCodeObject, co_lnotab);
#endif
#if V >= 11
    LISTED(code_name, code_object.qualname, offsetof(PyCodeObject, co_qualname));
    LISTED(code_variables, code_object.localsplusnames, offsetof(PyCodeObject, co_localsplusnames));
    LISTED(code_bytes, code_object.co_code_adaptive, offsetof(PyCodeObject, co_code_adaptive));
    FIELD(code_handlers, PyCodeObject, co_exceptiontable);
    FIELD(code_first_traceable, PyCodeObject, _co_firsttraceable);
#else
    FIELD(code_name, PyCodeObject, co_name);
    FIELD(code_variables, PyCodeObject, co_varnames);
    FIELD(code_bytes, PyCodeObject, co_code);
    FIELD(code_cells, PyCodeObject, co_cellvars);
    FIELD(code_free, PyCodeObject, co_freevars);
#endif
    NUMBER(return_value, RETURN_VALUE);
#ifdef RETURN_CONST
    NUMBER(return_constant, RETURN_CONST);
#endif
}

static void objects(void) {
    LISTED(object_header, pyobject.size, sizeof(PyObject));
    LISTED(object_type, pyobject.ob_type, offsetof(PyObject, ob_type));
    LISTED(type_name, type_object.tp_name, offsetof(PyTypeObject, tp_name));
    LISTED(type_flags, type_object.tp_flags, offsetof(PyTypeObject, tp_flags));
    _Static_assert(offsetof(PyTypeObject, tp_iternext) == offsetof(PyTypeObject, tp_name) + 25 * sizeof(void *), "see is_iterator");
    FIELD(type_size, PyTypeObject, tp_basicsize);
    FIELD(type_dict_offset, PyTypeObject, tp_dictoffset);
    FIELD(type_shared_keys, PyHeapTypeObject, ht_cached_keys);
    FIELD(method_self, PyCFunctionObject, m_self);

    PyASCIIObject text = {.state.kind = 1};
    uint32_t state;
    memcpy(&state, &text.state, sizeof state);
    NUMBER(string_kind_bit, __builtin_ctz(state));
    LISTED(string_state, unicode_object.state, offsetof(PyASCIIObject, state));
    LISTED(string_ascii, unicode_object.asciiobject_size, sizeof(PyASCIIObject));
    NUMBER(string_wide, sizeof(PyCompactUnicodeObject));
    LISTED(bytes_data, bytes_object.ob_sval, offsetof(PyBytesObject, ob_sval));
    LISTED(tuple_items, tuple_object.ob_item, offsetof(PyTupleObject, ob_item));
    LISTED(list_items, list_object.ob_item, offsetof(PyListObject, ob_item));
    FIELD(set_mask, PySetObject, mask);
    FIELD(set_table, PySetObject, table);

    LISTED(dict_keys, dict_object.ma_keys, offsetof(PyDictObject, ma_keys));
    LISTED(dict_values, dict_object.ma_values, offsetof(PyDictObject, ma_values));
#if V >= 11
    FIELD(keys_count, PyDictKeysObject, dk_nentries);
    FIELD(keys_indices, PyDictKeysObject, dk_indices);
    FIELD(keys_size, PyDictKeysObject, dk_log2_index_bytes);
    FIELD(keys_kind, PyDictKeysObject, dk_kind);
    FIELD(values_items, PyDictValues, values);
#else
    // These versions do not install the header that has struct _dictkeysobject.
    NUMBER(keys_count, 32);
    NUMBER(keys_indices, 40);
    NUMBER(keys_size, 8);
#endif
#if V >= 13
    NUMBER(dict_before_object, -MANAGED_DICT_OFFSET);
#elif V >= 11
    NUMBER(dict_before_object, 3 * sizeof(void *));
#endif
}

int main(void) {
    threads();
    frames();
    code();
    objects();
}
