/* A pickle is a program for a stack machine. Python's pickletools module lists the opcodes. */
#include "weights/pickle.h"

#include "base/error.h"
#include "data/file_reader.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define STOP '.'
#define TO_MARK (-1)

/* The first failure is kept, and whatever follows it does nothing. */
typedef struct machine {
    sfit_pickle *pickle;
    sfit_file_reader reader;
    SFIT_PICKLE_TABLE(sfit_pickled) stack, memo;
    sfit_status status;
    sfit_error *error;
} machine;

static const sfit_pickled OTHER = {.kind = SFIT_PICKLED_OTHER};
static const sfit_pickled MARK = {.kind = SFIT_PICKLED_MARK};

static void fail(machine *m, const char *reason) {
    if (m->status == SFIT_OK) {
        m->status = m->reader.status != SFIT_OK
                        ? SFIT_FAIL(m->error, m->reader.status, "%s", m->reader.error.message)
                        : SFIT_FAIL(m->error, SFIT_INVALID, "its pickle %s", reason);
    }
}

/* Returns the table, with room for one more item unless the machine has failed. */
static void *grow(machine *m, void *table, size_t count, size_t *capacity, size_t item_bytes) {
    if (m->status != SFIT_OK || count < *capacity) {
        return table;
    }
    const size_t more = *capacity / 4 + 16;
    m->pickle->bytes += more * item_bytes;
    if (m->pickle->bytes > SFIT_PICKLE_MAX_BYTES) {
        m->status = SFIT_FAIL(m->error, SFIT_INVALID,
                              "its pickle has more objects than can be listed in %s; save the "
                              "state_dict alone",
                              sfit_size_format(SFIT_PICKLE_MAX_BYTES).text);
        return table;
    }
    void *grown = sfit_resize(m->pickle->hooks, table, *capacity + more, item_bytes);
    if (!grown) {
        m->status = SFIT_FAIL_MEMORY(m->error);
        return table;
    }
    *capacity += more;
    return grown;
}

#define APPEND(m, table, ...)                                                                      \
    do {                                                                                           \
        (table).at = grow(m, (table).at, (table).count, &(table).capacity, sizeof *(table).at);    \
        if ((m)->status == SFIT_OK) {                                                              \
            (table).at[(table).count++] = __VA_ARGS__;                                             \
        }                                                                                          \
    } while (0)

static void push(machine *m, sfit_pickled value) {
    APPEND(m, m->stack, value);
}

static sfit_pickled pop(machine *m) {
    if (m->stack.count == 0) {
        fail(m, "is damaged");
        return OTHER;
    }
    return m->stack.at[--m->stack.count];
}

static sfit_pickled peek(machine *m) {
    const sfit_pickled top = pop(m);
    push(m, top);
    return top;
}

/* Values that have been popped. They last until the next push. */
typedef struct operands {
    const sfit_pickled *at;
    size_t count;
} operands;

static operands pop_many(machine *m, int how_many) {
    const bool is_marked = how_many == TO_MARK;
    size_t count = is_marked ? 0 : (size_t)how_many;
    while (is_marked && count < m->stack.count &&
           m->stack.at[m->stack.count - count - 1].kind != SFIT_PICKLED_MARK) {
        count++;
    }
    if (count + is_marked > m->stack.count) {
        fail(m, "is damaged");
    }
    if (m->status != SFIT_OK || count + is_marked == 0) {
        return (operands){0};
    }
    m->stack.count -= count + is_marked;
    return (operands){m->stack.at + m->stack.count + is_marked, count};
}

static uint64_t read_number(machine *m, int bytes) {
    uint64_t number = 0;
    if (sfit_file_reader_read(&m->reader, &number, (size_t)bytes) != (size_t)bytes) {
        fail(m, "is cut short");
    }
    return number;
}

static void pass_over(machine *m, uint64_t bytes) {
    if (bytes > m->reader.end - m->reader.position) {
        fail(m, "is cut short");
    } else {
        m->reader.position += bytes;
    }
}

/* ---- Opcodes. `n` is the bytes of the argument that follows, or the values that are taken. --- */

static void ignore(machine *m, int n) {
    pass_over(m, (uint64_t)n);
}

static void push_mark(machine *m, int n) {
    (void)n;
    push(m, MARK);
}

static void push_other(machine *m, int n) {
    ignore(m, n);
    push(m, OTHER);
}

static void push_integer(machine *m, int n) {
    const uint64_t bits = read_number(m, n);
    push(m, (sfit_pickled){SFIT_PICKLED_INTEGER, 0, n == 4 ? (int32_t)bits : (int64_t)bits});
}

static void push_long(machine *m, int n) {
    const uint64_t length = read_number(m, n);
    if (length == 0 || length > sizeof(int64_t)) {
        pass_over(m, length);
        push(m, OTHER);
        return;
    }
    const uint64_t sign = UINT64_C(1) << (8 * length - 1);
    const uint64_t bits = read_number(m, (int)length);
    push(m, (sfit_pickled){SFIT_PICKLED_INTEGER, 0, (int64_t)((bits ^ sign) - sign)});
}

static sfit_pickled text_at(uint64_t offset, uint64_t length) {
    return length > UINT32_MAX
               ? OTHER
               : (sfit_pickled){SFIT_PICKLED_TEXT, (uint32_t)length, (int64_t)offset};
}

static void push_text(machine *m, int n) {
    const uint64_t length = read_number(m, n);
    push(m, text_at(m->reader.position, length));
    pass_over(m, length);
}

static void push_bytes(machine *m, int n) {
    pass_over(m, read_number(m, n));
    push(m, OTHER);
}

static void push_lines(machine *m, int n) {
    for (int line = 0; line < n; line++) {
        const uint64_t start = m->reader.position;
        uint64_t length = 0;
        while (read_number(m, 1) != '\n' && m->status == SFIT_OK) {
            length++;
        }
        push(m, text_at(start, length));
    }
}

static void gather(machine *m, int n, sfit_pickled_kind kind) {
    const operands taken = pop_many(m, n);
    const sfit_pickled whole = {kind, (uint32_t)taken.count, (int64_t)m->pickle->items.count};
    for (size_t i = 0; i < taken.count; i++) {
        APPEND(m, m->pickle->items, taken.at[i]);
    }
    push(m, whole);
}

static void make_tuple(machine *m, int n) {
    gather(m, n, SFIT_PICKLED_TUPLE);
}

static void make_global(machine *m, int n) {
    push_lines(m, n);
    gather(m, 2, SFIT_PICKLED_GLOBAL);
}

static void make_reference(machine *m, int n) {
    (void)n;
    sfit_pickled id = pop(m);
    if (id.kind == SFIT_PICKLED_TUPLE) {
        id.kind = SFIT_PICKLED_REFERENCE;
        APPEND(m, m->pickle->references, id);
    }
    push(m, id);
}

static void make_box(machine *m, int n) {
    const operands taken = pop_many(m, n);
    const bool is_object = n != TO_MARK && taken.count >= 2;
    const sfit_pickled box = {SFIT_PICKLED_BOX, 0, (int64_t)m->pickle->boxes.count};
    APPEND(m, m->pickle->boxes,
           (sfit_pickle_box){is_object ? taken.at[0] : OTHER, is_object ? taken.at[1] : OTHER,
                             SFIT_NO_ENTRY, SFIT_NO_ENTRY, 0});
    push(m, box);
}

/* Into the box on top of the stack. Without a `key`, the value gets the next index. */
static void put(machine *m, const sfit_pickled *key, sfit_pickled value) {
    sfit_pickle *pickle = m->pickle;
    const sfit_pickled target = peek(m);
    if (m->status != SFIT_OK || target.kind != SFIT_PICKLED_BOX) {
        return;
    }
    sfit_pickle_box *box = &pickle->boxes.at[target.number];
    const sfit_pickled index = {SFIT_PICKLED_INTEGER, 0, box->count++};
    if (value.kind != SFIT_PICKLED_BOX && value.kind != SFIT_PICKLED_TUPLE &&
        !(value.kind == SFIT_PICKLED_TEXT && pickle->keeps_texts)) {
        return;
    }
    const int32_t entry = (int32_t)pickle->entries.count;
    APPEND(m, pickle->entries, (sfit_pickle_entry){key ? *key : index, value, SFIT_NO_ENTRY});
    if (m->status == SFIT_OK) {
        *(box->last == SFIT_NO_ENTRY ? &box->first : &pickle->entries.at[box->last].next) = entry;
        box->last = entry;
    }
}

static void append(machine *m, int n) {
    const operands taken = pop_many(m, n);
    for (size_t i = 0; i < taken.count; i++) {
        put(m, NULL, taken.at[i]);
    }
}

static void set_items(machine *m, int n) {
    const operands taken = pop_many(m, n);
    for (size_t i = 0; i + 1 < taken.count; i += 2) {
        put(m, &taken.at[i], taken.at[i + 1]);
    }
}

static void set_state(machine *m, int n) {
    (void)n;
    put(m, &MARK, pop(m));
}

static void drop(machine *m, int n) {
    (void)pop_many(m, n);
}

static void remember(machine *m, int n) {
    const uint64_t index = n > 0 ? read_number(m, n) : m->memo.count;
    while (m->status == SFIT_OK && m->memo.count <= index) {
        APPEND(m, m->memo, OTHER);
    }
    const sfit_pickled top = peek(m);
    if (m->status == SFIT_OK) {
        m->memo.at[index] = top;
    }
}

static void recall(machine *m, int n) {
    const uint64_t index = read_number(m, n);
    if (index < m->memo.count) {
        push(m, m->memo.at[index]);
    } else {
        fail(m, "is damaged");
    }
}

static const struct {
    void (*run)(machine *m, int n);
    int n;
} opcodes[UINT8_MAX + 1] = {
    [0x80] = {ignore, 1},          /* PROTO */
    [0x95] = {ignore, 8},          /* FRAME */
    ['('] = {push_mark, 0},        /* MARK */
    ['0'] = {drop, 1},             /* POP */
    ['1'] = {drop, TO_MARK},       /* POP_MARK */
    ['N'] = {push_other, 0},       /* NONE */
    [0x88] = {push_other, 0},      /* NEWTRUE */
    [0x89] = {push_other, 0},      /* NEWFALSE */
    ['G'] = {push_other, 8},       /* BINFLOAT */
    [0x82] = {push_other, 1},      /* EXT1 */
    [0x83] = {push_other, 2},      /* EXT2 */
    [0x84] = {push_other, 4},      /* EXT4 */
    ['K'] = {push_integer, 1},     /* BININT1 */
    ['M'] = {push_integer, 2},     /* BININT2 */
    ['J'] = {push_integer, 4},     /* BININT */
    [0x8a] = {push_long, 1},       /* LONG1 */
    [0x8b] = {push_long, 4},       /* LONG4 */
    ['I'] = {push_lines, 1},       /* INT */
    ['U'] = {push_text, 1},        /* SHORT_BINSTRING */
    ['T'] = {push_text, 4},        /* BINSTRING */
    [0x8c] = {push_text, 1},       /* SHORT_BINUNICODE */
    ['X'] = {push_text, 4},        /* BINUNICODE */
    [0x8d] = {push_text, 8},       /* BINUNICODE8 */
    ['C'] = {push_bytes, 1},       /* SHORT_BINBYTES */
    ['B'] = {push_bytes, 4},       /* BINBYTES */
    [0x8e] = {push_bytes, 8},      /* BINBYTES8 */
    [0x96] = {push_bytes, 8},      /* BYTEARRAY8 */
    [')'] = {make_tuple, 0},       /* EMPTY_TUPLE */
    [0x85] = {make_tuple, 1},      /* TUPLE1 */
    [0x86] = {make_tuple, 2},      /* TUPLE2 */
    [0x87] = {make_tuple, 3},      /* TUPLE3 */
    ['t'] = {make_tuple, TO_MARK}, /* TUPLE */
    ['c'] = {make_global, 2},      /* GLOBAL */
    [0x93] = {make_global, 0},     /* STACK_GLOBAL */
    ['Q'] = {make_reference, 0},   /* BINPERSID */
    [']'] = {make_box, 0},         /* EMPTY_LIST */
    ['}'] = {make_box, 0},         /* EMPTY_DICT */
    [0x8f] = {make_box, 0},        /* EMPTY_SET */
    [0x91] = {make_box, TO_MARK},  /* FROZENSET */
    ['R'] = {make_box, 2},         /* REDUCE */
    [0x81] = {make_box, 2},        /* NEWOBJ */
    [0x92] = {make_box, 3},        /* NEWOBJ_EX */
    ['a'] = {append, 1},           /* APPEND */
    ['e'] = {append, TO_MARK},     /* APPENDS */
    [0x90] = {drop, TO_MARK},      /* ADDITEMS */
    ['s'] = {set_items, 2},        /* SETITEM */
    ['u'] = {set_items, TO_MARK},  /* SETITEMS */
    ['b'] = {set_state, 0},        /* BUILD */
    ['q'] = {remember, 1},         /* BINPUT */
    ['r'] = {remember, 4},         /* LONG_BINPUT */
    [0x94] = {remember, 0},        /* MEMOIZE */
    ['h'] = {recall, 1},           /* BINGET */
    ['j'] = {recall, 4},           /* LONG_BINGET */
};

sfit_status sfit_pickle_read(sfit_pickle *pickle, uint64_t *position, uint64_t end,
                             sfit_pickled *root, sfit_error *error) {
    machine m = {.pickle = pickle, .error = error};
    sfit_file_reader_begin(&m.reader, pickle->file, *position, end);
    for (uint64_t code = 0; m.status == SFIT_OK && (code = read_number(&m, 1)) != STOP;) {
        if (opcodes[code].run) {
            opcodes[code].run(&m, opcodes[code].n);
        } else {
            fail(&m, "is damaged, or was saved with a pickle_protocol below 2");
        }
    }
    *root = pop(&m);
    *position = m.reader.position;
    pickle->bytes -= (m.stack.capacity + m.memo.capacity) * sizeof(sfit_pickled);
    sfit_release(m.stack.at);
    sfit_release(m.memo.at);
    return m.status;
}

void sfit_pickle_free(sfit_pickle *pickle) {
    sfit_release(pickle->items.at);
    sfit_release(pickle->references.at);
    sfit_release(pickle->boxes.at);
    sfit_release(pickle->entries.at);
}

sfit_pickled sfit_pickle_item(const sfit_pickle *pickle, sfit_pickled of, size_t index) {
    const bool has_items = of.kind == SFIT_PICKLED_TUPLE || of.kind == SFIT_PICKLED_GLOBAL ||
                           of.kind == SFIT_PICKLED_REFERENCE;
    return has_items && index < of.length ? pickle->items.at[(size_t)of.number + index] : OTHER;
}

const sfit_pickle_box *sfit_pickle_box_of(const sfit_pickle *pickle, sfit_pickled value) {
    return value.kind == SFIT_PICKLED_BOX ? &pickle->boxes.at[value.number] : NULL;
}

sfit_status sfit_pickle_text(const sfit_pickle *pickle, sfit_pickled value, char *text, size_t size,
                             sfit_error *error) {
    text[0] = '\0';
    if (value.kind == SFIT_PICKLED_INTEGER &&
        (size_t)snprintf(text, size, "%" PRId64, value.number) >= size) {
        text[0] = '\0';
    }
    if (value.kind != SFIT_PICKLED_TEXT || value.length >= size) {
        return SFIT_OK;
    }
    text[value.length] = '\0';
    return sfit_file_read(pickle->file, (uint64_t)value.number, text, value.length, error);
}
