/* An archive ends with a record that points to a directory, whose entries point to the members. A
 * number too large for its field is all ones there, and is given again in a "zip64" record. */
#include "data/formats/zip.h"

#include <inttypes.h>
#include <string.h>

#include "base/error.h"

#define END_BYTES 22
#define LOCATOR_BYTES 20
#define END64_BYTES 56
#define ENTRY_BYTES 46
#define LOCAL_BYTES 30
#define MAX_COMMENT_BYTES 65535
#define ZIP64_FIELD 1
#define ENCRYPTED 1U

enum {
    STORED = 0,
    DEFLATED = 8
};

typedef struct directory {
    uint64_t offset, count;
} directory;

typedef struct entry {
    uint64_t flags, method, crc, size, packed_size, offset;
    char name[SFIT_ZIP_MAX_NAME_BYTES + 1]; /* empty if it is longer */
} entry;

static uint64_t number(const uint8_t *bytes, size_t count) {
    uint64_t value = 0;
    memcpy(&value, bytes, count);
    return value;
}

/* Damage may only be the echo of an I/O error. */
static sfit_status fail(const sfit_file_reader *reader, const char *reason, sfit_error *error) {
    return reader->status != SFIT_OK ? SFIT_FAIL(error, reader->status, "%s", reader->error.message)
                                     : SFIT_FAIL(error, SFIT_INVALID, "%s", reason);
}

static sfit_status fail_damaged(const sfit_file_reader *reader, sfit_error *error) {
    return fail(reader, "the archive is damaged", error);
}

static bool read_record(sfit_file_reader *reader, uint64_t offset, const char *signature,
                        uint8_t *record, size_t bytes) {
    reader->position = offset;
    return sfit_file_reader_read(reader, record, bytes) == bytes &&
           memcmp(record, signature, 4) == 0;
}

/* ---- The directory ------------------------------------------------------------------------- */

/* The end record is last but for its comment, which NumPy never writes. */
static bool find_end(sfit_file_reader *reader, uint8_t *record, uint64_t *offset) {
    if (reader->end < END_BYTES) {
        return false;
    }
    const uint64_t last = reader->end - END_BYTES;
    *offset = last;
    if (read_record(reader, last, "PK\5\6", record, END_BYTES)) {
        return true;
    }
    for (*offset = last > MAX_COMMENT_BYTES ? last - MAX_COMMENT_BYTES : 0; *offset < last;
         ++*offset) {
        if (read_record(reader, *offset, "PK\5\6", record, 4) &&
            read_record(reader, *offset, "PK\5\6", record, END_BYTES) &&
            *offset + number(record + 20, 2) == last) {
            return true;
        }
    }
    return false;
}

static sfit_status find_directory(sfit_file_reader *reader, uint64_t most, directory *found,
                                  sfit_error *error) {
    uint8_t record[END64_BYTES];
    uint64_t end = 0;
    if (!find_end(reader, record, &end)) {
        return fail(reader, "the archive is cut short", error);
    }
    *found = (directory){number(record + 16, 4), number(record + 10, 2)};
    if (found->offset == UINT32_MAX || found->count == UINT16_MAX) {
        if (end < LOCATOR_BYTES ||
            !read_record(reader, end - LOCATOR_BYTES, "PK\6\7", record, LOCATOR_BYTES) ||
            !read_record(reader, number(record + 8, 8), "PK\6\6", record, END64_BYTES)) {
            return fail_damaged(reader, error);
        }
        *found = (directory){number(record + 48, 8), number(record + 32, 8)};
    }
    if (found->count > most) {
        return SFIT_FAIL(error, SFIT_INVALID, "the archive has more than %" PRIu64 " members",
                         most);
    }
    return SFIT_OK;
}

/* The reader is at the entry's extra fields. A number that none of them gives stays all ones. */
static void read_large_numbers(sfit_file_reader *reader, uint64_t extra_bytes, entry *found) {
    const uint64_t end = reader->position + extra_bytes;
    uint8_t head[4];
    while (reader->position < end &&
           sfit_file_reader_read(reader, head, sizeof head) == sizeof head) {
        if (number(head, 2) == ZIP64_FIELD) {
            uint64_t *const numbers[] = {&found->size, &found->packed_size, &found->offset};
            for (size_t i = 0; i < 3; i++) {
                if (*numbers[i] == UINT32_MAX) {
                    sfit_file_reader_read(reader, numbers[i], sizeof(uint64_t));
                }
            }
            return;
        }
        reader->position += number(head + 2, 2);
    }
}

/* Moves `*offset` on to the next. */
static sfit_status read_entry(sfit_file_reader *reader, uint64_t *offset, entry *result,
                              sfit_error *error) {
    uint8_t record[ENTRY_BYTES];
    if (!read_record(reader, *offset, "PK\1\2", record, sizeof record)) {
        return fail_damaged(reader, error);
    }
    const uint64_t name_bytes = number(record + 28, 2);
    const uint64_t extra_bytes = number(record + 30, 2);
    *result = (entry){.flags = number(record + 8, 2),
                      .method = number(record + 10, 2),
                      .crc = number(record + 16, 4),
                      .packed_size = number(record + 20, 4),
                      .size = number(record + 24, 4),
                      .offset = number(record + 42, 4)};
    sfit_file_reader_read(reader, result->name, name_bytes < sizeof result->name ? name_bytes : 0);
    reader->position = *offset + sizeof record + name_bytes;
    read_large_numbers(reader, extra_bytes, result);
    *offset += sizeof record + name_bytes + extra_bytes + number(record + 32, 2);
    return reader->status == SFIT_OK ? SFIT_OK : fail_damaged(reader, error);
}

/* Of several with one name the last counts, as in Python. */
static sfit_status find_entry(sfit_file_reader *reader, const char *name, entry *result,
                              bool *found, sfit_error *error) {
    directory list = {0};
    SFIT_TRY(find_directory(reader, SFIT_ZIP_MAX_MEMBERS, &list, error));
    for (uint64_t i = 0; i < list.count; i++) {
        entry next = {0};
        SFIT_TRY(read_entry(reader, &list.offset, &next, error));
        if (strcmp(next.name, name) == 0) {
            *found = true;
            *result = next;
        }
    }
    return SFIT_OK;
}

/* Where a member's bytes begin. It reads past the reader's buffer, which holds the directory. */
static sfit_status locate(const sfit_file_reader *reader, const entry *found, uint64_t *start,
                          sfit_error *error) {
    uint8_t record[LOCAL_BYTES];
    if (sfit_add(found->offset, sizeof record) > reader->end) {
        return fail_damaged(reader, error);
    }
    SFIT_TRY(sfit_file_read(reader->file, found->offset, record, sizeof record, error));
    *start = found->offset + sizeof record + number(record + 26, 2) + number(record + 28, 2);
    return memcmp(record, "PK\3\4", 4) == 0 && sfit_add(*start, found->packed_size) <= reader->end
               ? SFIT_OK
               : fail_damaged(reader, error);
}

sfit_status sfit_zip_list(const sfit_file *archive, uint64_t most_members, sfit_zip_visitor visit,
                          void *context, sfit_error *error) {
    sfit_file_reader reader;
    directory list = {0};
    sfit_file_reader_begin(&reader, archive, 0, archive->size);
    SFIT_TRY(find_directory(&reader, most_members, &list, error));
    for (uint64_t i = 0; i < list.count; i++) {
        entry next = {0};
        SFIT_TRY(read_entry(&reader, &list.offset, &next, error));
        sfit_zip_entry listed = {.name = next.name,
                                 .size = next.size,
                                 .crc = (uint32_t)next.crc,
                                 .is_stored = next.method == STORED && !(next.flags & ENCRYPTED) &&
                                              next.size == next.packed_size};
        SFIT_TRY(locate(&reader, &next, &listed.offset, error));
        SFIT_TRY(visit(context, &listed, error));
    }
    return SFIT_OK;
}

/* ---- A member ------------------------------------------------------------------------------ */

static void *take(void *workspace, unsigned count, unsigned size) {
    return sfit_workspace_take(workspace, count, size);
}

static void leave(void *workspace, void *memory) {
    (void)workspace;
    (void)memory;
}

/* Narrows the reader to the member's own bytes. */
static sfit_status enter(sfit_file_reader *reader, const entry *found, sfit_error *error) {
    if (found->flags & ENCRYPTED || (found->method != STORED && found->method != DEFLATED)) {
        return fail(reader, "the archive is encrypted, or compressed as NumPy does not", error);
    }
    uint64_t start = 0;
    SFIT_TRY(locate(reader, found, &start, error));
    const uint64_t ratio = found->method == DEFLATED ? SFIT_DEFLATE_MAX_RATIO : 1;
    if (found->size > sfit_mul(found->packed_size, ratio)) {
        return fail_damaged(reader, error);
    }
    sfit_file_reader_begin(reader, reader->file, start, start + found->packed_size);
    return SFIT_OK;
}

void sfit_zip_member_open_bare(const sfit_file *file, sfit_zip_member *member) {
    sfit_file_reader_begin(&member->reader, file, 0, file->size);
    member->left = file->size;
    member->is_deflated = member->is_checked = false;
}

sfit_status sfit_zip_member_open(const sfit_file *archive, const char *name,
                                 sfit_workspace *workspace, sfit_zip_member *member, bool *found,
                                 sfit_error *error) {
    entry about = {0};
    *found = false;
    sfit_zip_member_open_bare(archive, member);
    SFIT_TRY(find_entry(&member->reader, name, &about, found, error));
    if (!*found) {
        return SFIT_OK;
    }
    SFIT_TRY(enter(&member->reader, &about, error));
    member->left = about.size;
    member->is_deflated = about.method == DEFLATED;
    member->is_checked = true;
    member->crc = 0;
    member->wanted_crc = (uint32_t)about.crc;
    member->inflater = (z_stream){.zalloc = take, .zfree = leave, .opaque = workspace};
    sfit_workspace_clear(workspace);
    return !member->is_deflated || inflateInit2(&member->inflater, -MAX_WBITS) == Z_OK
               ? SFIT_OK
               : SFIT_FAIL_MEMORY(error);
}

static sfit_status inflate_into(sfit_zip_member *member, void *bytes, size_t count,
                                sfit_error *error) {
    z_stream *inflater = &member->inflater;
    inflater->next_out = bytes;
    inflater->avail_out = (unsigned)count;
    int code = Z_OK;
    while (code == Z_OK && inflater->avail_out > 0) {
        if (inflater->avail_in == 0) {
            inflater->avail_in =
                (unsigned)sfit_file_reader_next(&member->reader, SIZE_MAX, &inflater->next_in);
        }
        code = inflate(inflater, Z_NO_FLUSH);
    }
    if (code == Z_MEM_ERROR) {
        return SFIT_FAIL_MEMORY(error);
    }
    return inflater->avail_out == 0 && (code == Z_OK || code == Z_STREAM_END)
               ? SFIT_OK
               : fail_damaged(&member->reader, error);
}

static sfit_status fail_short(const sfit_zip_member *member, sfit_error *error) {
    return fail(&member->reader, "the file is cut short", error);
}

sfit_status sfit_zip_member_read(sfit_zip_member *member, void *bytes, size_t count,
                                 sfit_error *error) {
    if (count > member->left || count > UINT32_MAX) {
        return fail_short(member, error);
    }
    if (member->is_deflated) {
        SFIT_TRY(inflate_into(member, bytes, count, error));
    } else if (sfit_file_reader_read(&member->reader, bytes, count) < count) {
        return fail_short(member, error);
    }
    member->left -= count;
    if (member->is_checked) {
        sfit_crc_add(&member->crc, bytes, count);
        if (member->left == 0 && member->crc != member->wanted_crc) {
            return fail(&member->reader, "the archive's checksum is wrong", error);
        }
    }
    return SFIT_OK;
}

sfit_status sfit_zip_member_skip(sfit_zip_member *member, uint64_t count, sfit_error *error) {
    if (count > member->left) {
        return fail_short(member, error);
    }
    if (!member->is_deflated) {
        member->reader.position += count;
        member->left -= count;
        member->is_checked = member->is_checked && count == 0;
        return SFIT_OK;
    }
    uint8_t piece[16 * 1024];
    for (uint64_t done = 0; done < count; done += sizeof piece) {
        SFIT_TRY(sfit_zip_member_read(
            member, piece, count - done < sizeof piece ? count - done : sizeof piece, error));
    }
    return SFIT_OK;
}
