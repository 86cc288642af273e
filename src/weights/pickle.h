/* Reading a Python pickle as plain data. Nothing is imported and nothing is called: a call is
 * recorded as a box that says what would have been called, and with what.
 *
 * Only what can lead to a tensor is kept. Texts stay in the file until they are asked for. */
#ifndef SFIT_WEIGHTS_PICKLE_H
#define SFIT_WEIGHTS_PICKLE_H

#include "base/hooks.h"
#include "data/file.h"

#define SFIT_PICKLE_MAX_BYTES (UINT64_C(16) << 20U) /* of host memory, for all its tables */

typedef enum sfit_pickled_kind {
    SFIT_PICKLED_OTHER,     /* None, a float, bytes and so on */
    SFIT_PICKLED_MARK,      /* only while reading */
    SFIT_PICKLED_INTEGER,   /* `number` */
    SFIT_PICKLED_TEXT,      /* `length` bytes at the file's offset `number` */
    SFIT_PICKLED_TUPLE,     /* `length` of the pickle's `items`, from `number` */
    SFIT_PICKLED_GLOBAL,    /* likewise: a module's name, and a name in it */
    SFIT_PICKLED_REFERENCE, /* likewise: a persistent id, which stands for something outside */
    SFIT_PICKLED_BOX        /* `number` among `boxes`: a list, dict, set or object */
} sfit_pickled_kind;

typedef struct sfit_pickled {
    sfit_pickled_kind kind;
    uint32_t length;
    int64_t number;
} sfit_pickled;

#define SFIT_NO_ENTRY (-1)

/* The key of a list's entry is its index. An object's state is an entry whose key is a mark. */
typedef struct sfit_pickle_entry {
    sfit_pickled key, value;
    int32_t next;
} sfit_pickle_entry;

typedef struct sfit_pickle_box {
    sfit_pickled callable, arguments; /* for an object */
    int32_t first, last;              /* entries */
    int64_t count;                    /* of the values put in it, kept or not */
} sfit_pickle_box;

#define SFIT_PICKLE_TABLE(type)                                                                    \
    struct {                                                                                       \
        type *at;                                                                                  \
        size_t count, capacity;                                                                    \
    }

/* Start from `hooks`, `file` and zeros, and free it whatever happens. */
typedef struct sfit_pickle {
    const sfit_hooks *hooks;
    const sfit_file *file;
    bool keeps_texts; /* as the values of entries */
    SFIT_PICKLE_TABLE(sfit_pickled) items, references;
    SFIT_PICKLE_TABLE(sfit_pickle_box) boxes;
    SFIT_PICKLE_TABLE(sfit_pickle_entry) entries;
    uint64_t bytes; /* in the tables */
} sfit_pickle;

/* Reads the pickle of protocol 2 to 5 at `*position`, which moves past it. What earlier calls have
 * read stays valid. SFIT_INVALID has the reason alone as its message. */
sfit_status sfit_pickle_read(sfit_pickle *pickle, uint64_t *position, uint64_t end,
                             sfit_pickled *root, sfit_error *error);
void sfit_pickle_free(sfit_pickle *pickle);

/* Of a tuple, global or reference; of kind OTHER if there is none. */
sfit_pickled sfit_pickle_item(const sfit_pickle *pickle, sfit_pickled of, size_t index);
/* NULL for anything but a box. */
const sfit_pickle_box *sfit_pickle_box_of(const sfit_pickle *pickle, sfit_pickled value);
/* A text, or an integer's digits. It is empty for anything else, and for what does not fit. */
sfit_status sfit_pickle_text(const sfit_pickle *pickle, sfit_pickled value, char *text, size_t size,
                             sfit_error *error);

#endif
