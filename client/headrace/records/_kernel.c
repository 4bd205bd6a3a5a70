/* Validation and parsing of Kafka record batches (magic 2): the loops that run once per record or
 * per batch, and so are too slow in Python. kernel_twin.py documents each exported function, and
 * the same tests run against both. Every input is untrusted. */

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

/* A name that ends in _AT is a field's byte position in the batch header. */
enum {
    LENGTH_AT = 8,
    LENGTH_EXCLUDES = 12,
    LEADER_EPOCH_AT = 12,
    MAGIC_AT = 16,
    CRC_AT = 17,
    CRC_COVERS_FROM = 21,
    ATTRIBUTES_AT = 21,
    LAST_OFFSET_DELTA_AT = 23,
    BASE_TIMESTAMP_AT = 27,
    MAX_TIMESTAMP_AT = 35,
    PRODUCER_ID_AT = 43,
    BASE_SEQUENCE_AT = 53,
    RECORD_COUNT_AT = 57,
    HEADER_BYTES = 61,
    /* For a smaller buffer, releasing the GIL costs more than scanning the records. */
    RELEASE_GIL_BYTES = 2 << 20,
};

/* The continuation marker that starts an Arrow IPC stream. */
static const char ARROW_MARK[] = "\xff\xff\xff\xff";

/* A bounded read position. A read that fails sets `bad` and returns zero, so callers need to check
 * only once per record. */
typedef struct {
    const uint8_t *at, *end;
    int bad;
} Cursor;

typedef struct {
    int64_t timestamp_delta, offset_delta, key_size, value_size;
    const uint8_t *after_timestamp, *key, *value;
} Record;

static inline int64_t read_varint(Cursor *c, int max_bytes)
{
    uint64_t zigzag = 0;
    for (int i = 0; i < max_bytes && c->at < c->end; i++) {
        uint8_t byte = *c->at++;
        zigzag |= (uint64_t)(byte & 0x7f) << (7 * i);
        if (byte < 0x80)
            return (int64_t)(zigzag >> 1) ^ -(int64_t)(zigzag & 1);
    }
    c->bad = 1;
    return 0;
}

/* Step over a length-prefixed field and return its size; -1 is null. */
static inline int64_t skip_field(Cursor *c, int64_t min_size)
{
    int64_t size = read_varint(c, 5);
    if (size < min_size || size > c->end - c->at) {
        c->bad = 1;
        return 0;
    }
    if (size > 0)
        c->at += size;
    return size;
}

/* Parse the next record and advance past it. Return 0 if it is malformed. */
static inline int read_record(Cursor *records, Record *record)
{
    int64_t size = skip_field(records, 1);
    if (records->bad)
        return 0;
    Cursor c = {records->at - size + 1 /* attributes */, records->at, 0};
    record->timestamp_delta = read_varint(&c, 10);
    record->after_timestamp = c.at;
    record->offset_delta = read_varint(&c, 5);
    record->key_size = skip_field(&c, -1);
    record->key = record->key_size < 0 ? NULL : c.at - record->key_size;
    record->value_size = skip_field(&c, -1);
    record->value = c.at - (record->value_size > 0 ? record->value_size : 0);
    int64_t headers = read_varint(&c, 5);
    for (int64_t i = 0; i < headers && !c.bad; i++) {
        skip_field(&c, 0);
        skip_field(&c, -1);
    }
    return !c.bad && headers >= 0 && c.at == c.end;
}

static Cursor cursor_over(const Py_buffer *buffer)
{
    const uint8_t *start = buffer->buf;
    return (Cursor){start, start + buffer->len, 0};
}

/* The result of scanning a batch's records: how many were read, the greatest timestamp delta,
 * how many values start with ARROW_MARK, and how many keys are null. */
typedef struct {
    const char *fault; /* NULL, or an error format that takes the index of the last record read. */
    long long read, newest, marked, keyless;
} Survey;

static Survey survey(Cursor c, long long count)
{
    Survey s = {.newest = INT64_MIN};
    for (; s.read < count && !s.fault; s.read++) {
        Record record;
        if (!read_record(&c, &record))
            s.fault = "record %lld is malformed";
        else if (record.offset_delta != s.read)
            s.fault = "record %lld has the wrong offset delta";
        else {
            s.newest = record.timestamp_delta > s.newest ? record.timestamp_delta : s.newest;
            s.marked += record.value_size >= 4 && memcmp(record.value, ARROW_MARK, 4) == 0;
            s.keyless += record.key_size < 0;
        }
    }
    if (!s.fault && c.at != c.end)
        s.fault = "bytes follow record %lld, the last";
    return s;
}

static PyObject *check_records(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer buffer;
    long long count;
    if (!PyArg_ParseTuple(args, "y*L", &buffer, &count))
        return NULL;

    PyThreadState *thread = buffer.len >= RELEASE_GIL_BYTES ? PyEval_SaveThread() : NULL;
    Survey s = survey(cursor_over(&buffer), count);
    if (thread)
        PyEval_RestoreThread(thread);
    PyBuffer_Release(&buffer);
    return s.fault ? PyErr_Format(PyExc_ValueError, s.fault, s.read - 1)
                   : Py_BuildValue("LLL", s.newest, s.marked, s.keyless);
}

/* Builds the list item for one record. `start` is the start of the whole buffer, which positions
 * are relative to, and `end` is the end of this record. */
typedef PyObject *(*Describe)(const Record *r, const uint8_t *start, const uint8_t *end);

static PyObject *list_each(PyObject *args, Describe describe)
{
    Py_buffer buffer;
    if (!PyArg_ParseTuple(args, "y*", &buffer))
        return NULL;

    Cursor c = cursor_over(&buffer);
    PyObject *records = PyList_New(0);
    while (records && c.at < c.end) {
        Record r;
        PyObject *item =
            read_record(&c, &r)
                ? describe(&r, buffer.buf, c.at)
                : PyErr_Format(PyExc_ValueError, "record %zd is malformed", PyList_Size(records));
        if (!item || PyList_Append(records, item) < 0)
            Py_CLEAR(records);
        Py_XDECREF(item);
    }
    PyBuffer_Release(&buffer);
    return records;
}

static PyObject *describe_value(const Record *r, const uint8_t *start, const uint8_t *Py_UNUSED(end))
{
    return Py_BuildValue("LLnL", (long long)r->offset_delta, (long long)r->timestamp_delta,
                         (Py_ssize_t)(r->value - start), (long long)r->value_size);
}

static PyObject *describe_key(const Record *r, const uint8_t *start, const uint8_t *end)
{
    return Py_BuildValue("LLy#Onn", (long long)r->offset_delta, (long long)r->timestamp_delta,
                         (const char *)r->key, (Py_ssize_t)r->key_size,
                         r->value_size < 0 ? Py_True : Py_False,
                         (Py_ssize_t)(r->after_timestamp - start), (Py_ssize_t)(end - start));
}

static PyObject *list_records(PyObject *Py_UNUSED(module), PyObject *args)
{
    return list_each(args, describe_value);
}

static PyObject *list_keys(PyObject *Py_UNUSED(module), PyObject *args)
{
    return list_each(args, describe_key);
}

/* Append one row of int64s to a bytearray. Return 0 with an exception set if that fails. */
static int append_row(PyObject *table, const int64_t *row, size_t size)
{
    Py_ssize_t used = PyByteArray_Size(table);
    if (PyByteArray_Resize(table, used + (Py_ssize_t)size) < 0)
        return 0;
    memcpy(PyByteArray_AsString(table) + used, row, size);
    return 1;
}

/* Step over a length-prefixed field, and store its position and size in `span`. */
static inline void locate_field(Cursor *c, const uint8_t *start, int64_t *span)
{
    span[1] = skip_field(c, -1);
    span[0] = c->at - start - (span[1] > 0 ? span[1] : 0);
}

static PyObject *locate_fields(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer buffer;
    if (!PyArg_ParseTuple(args, "y*", &buffer))
        return NULL;

    Cursor all = cursor_over(&buffer);
    PyObject *records = PyByteArray_FromStringAndSize(NULL, 0);
    PyObject *headers = records ? PyByteArray_FromStringAndSize(NULL, 0) : NULL;
    int ok = headers != NULL;
    for (long long index = 0; ok && all.at < all.end; index++) {
        Record r;
        if (!(ok = read_record(&all, &r))) {
            PyErr_Format(PyExc_ValueError, "record %lld is malformed", index);
            break;
        }
        Cursor c = {r.after_timestamp, all.at, 0};
        int64_t record[6] = {read_varint(&c, 5), r.timestamp_delta}, header[5] = {index};
        locate_field(&c, buffer.buf, record + 2);
        locate_field(&c, buffer.buf, record + 4);
        ok = append_row(records, record, sizeof record);
        for (int64_t left = read_varint(&c, 5); ok && left; left--) {
            locate_field(&c, buffer.buf, header + 1);
            locate_field(&c, buffer.buf, header + 3);
            ok = append_row(headers, header, sizeof header);
        }
    }
    PyBuffer_Release(&buffer);
    PyObject *result = ok ? PyTuple_Pack(2, records, headers) : NULL;
    Py_XDECREF(records);
    Py_XDECREF(headers);
    return result;
}

static PyObject *least_timestamp_delta(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer buffer;
    if (!PyArg_ParseTuple(args, "y*", &buffer))
        return NULL;

    Cursor c = cursor_over(&buffer);
    long long least = INT64_MAX, index = 0;
    int ok = 1;
    for (Record r; c.at < c.end && (ok = read_record(&c, &r)); index++)
        least = r.timestamp_delta < least ? r.timestamp_delta : least;
    PyBuffer_Release(&buffer);
    return ok ? PyLong_FromLongLong(least)
              : PyErr_Format(PyExc_ValueError, "record %lld is malformed", index);
}

static inline uint32_t big_endian_32(const uint8_t *p)
{
    return (uint32_t)p[0] << 24 | (uint32_t)p[1] << 16 | (uint32_t)p[2] << 8 | p[3];
}

static inline uint64_t big_endian_64(const uint8_t *p)
{
    return (uint64_t)big_endian_32(p) << 32 | big_endian_32(p + 4);
}

/* Return 1 if the batch's CRC matches, 0 if not, and -1 with an exception set. */
static int checksum_holds(const uint8_t *batch, Py_ssize_t size, PyObject *crc32c)
{
    PyObject *covered = PyMemoryView_FromMemory((char *)batch + CRC_COVERS_FROM,
                                                size - CRC_COVERS_FROM, PyBUF_READ);
    if (!covered)
        return -1;
    PyObject *result = PyObject_CallFunctionObjArgs(crc32c, covered, NULL);
    Py_DECREF(covered);
    if (!result)
        return -1;
    unsigned long crc = PyLong_AsUnsignedLong(result);
    Py_DECREF(result);
    return PyErr_Occurred() ? -1 : crc == big_endian_32(batch + CRC_AT);
}

/* Every check of is_plain_batch except the CRC. */
static int looks_plain(const uint8_t *batch, Py_ssize_t size, double max_time)
{
    if (size < HEADER_BYTES || big_endian_64(batch) || batch[MAGIC_AT] != 2 ||
        (int32_t)big_endian_32(batch + LENGTH_AT) != size - LENGTH_EXCLUDES ||
        batch[ATTRIBUTES_AT] || batch[ATTRIBUTES_AT + 1])
        return 0;
    int64_t count = (int32_t)big_endian_32(batch + RECORD_COUNT_AT);
    int64_t first = (int64_t)big_endian_64(batch + BASE_TIMESTAMP_AT);
    int64_t newest = (int64_t)big_endian_64(batch + MAX_TIMESTAMP_AT), found;
    int lacks_sequence = batch[PRODUCER_ID_AT] < 0x80 && batch[BASE_SEQUENCE_AT] >= 0x80;
    if (count < 1 || count - 1 != big_endian_32(batch + LAST_OFFSET_DELTA_AT) || lacks_sequence ||
        (double)newest > max_time)
        return 0;
    Survey s = survey((Cursor){batch + HEADER_BYTES, batch + size, 0}, count);
    return !s.fault && !s.marked && !__builtin_add_overflow(first, s.newest, &found) &&
           found == newest;
}

static PyObject *is_plain_batch(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer buffer;
    double max_time;
    PyObject *crc32c;
    if (!PyArg_ParseTuple(args, "y*dO", &buffer, &max_time, &crc32c))
        return NULL;

    int plain = looks_plain(buffer.buf, buffer.len, max_time)
                    ? checksum_holds(buffer.buf, buffer.len, crc32c)
                    : 0;
    PyBuffer_Release(&buffer);
    return plain < 0 ? NULL : PyBool_FromLong(plain);
}

static PyObject *select_batches(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer buffer;
    long long first_offset, start_offset, end_offset, max_epoch;
    Py_ssize_t max_bytes, checked_start = 0, checked_end = 0, start = 0, end = 0;
    PyObject *crc32c;
    if (!PyArg_ParseTuple(args, "y*LLLnLO|nn", &buffer, &first_offset, &start_offset, &end_offset,
                          &max_bytes, &max_epoch, &crc32c, &checked_start, &checked_end))
        return NULL;

    uint64_t next_offset = (uint64_t)first_offset;
    int intact = 1;
    while ((int64_t)next_offset < end_offset && buffer.len - end >= HEADER_BYTES) {
        const uint8_t *batch = (const uint8_t *)buffer.buf + end;
        uint64_t base_offset = big_endian_64(batch);
        int64_t size = (int64_t)(int32_t)big_endian_32(batch + LENGTH_AT) + LENGTH_EXCLUDES;
        int32_t last_delta = (int32_t)big_endian_32(batch + LAST_OFFSET_DELTA_AT);
        intact = base_offset == next_offset && size >= HEADER_BYTES && batch[MAGIC_AT] == 2 &&
                 last_delta >= 0 && (int64_t)base_offset < INT64_MAX - last_delta;
        if (!intact || size > buffer.len - end)
            break;
        uint64_t following = base_offset + (uint64_t)last_delta + 1;
        if ((int64_t)following <= start_offset) {
            start = end + size;
        } else {
            if (end > start && end + size - start > max_bytes)
                break;
            intact = big_endian_32(batch + LEADER_EPOCH_AT) <= max_epoch;
            if (intact && (end < checked_start || end + size > checked_end))
                intact = checksum_holds(batch, size, crc32c);
            if (intact != 1)
                break;
        }
        end += size;
        next_offset = following;
    }
    PyBuffer_Release(&buffer);
    if (intact < 0)
        return NULL;
    if (!intact && end == start)
        return PyErr_Format(PyExc_ValueError, "the batch at offset %lld is damaged",
                            (long long)next_offset);
    return Py_BuildValue("nnL", start, end, (long long)next_offset);
}

static PyMethodDef functions[] = {
    {"check_records", check_records, METH_VARARGS, NULL},
    {"is_plain_batch", is_plain_batch, METH_VARARGS, NULL},
    {"list_records", list_records, METH_VARARGS, NULL},
    {"list_keys", list_keys, METH_VARARGS, NULL},
    {"locate_fields", locate_fields, METH_VARARGS, NULL},
    {"least_timestamp_delta", least_timestamp_delta, METH_VARARGS, NULL},
    {"select_batches", select_batches, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "headrace.records._kernel",
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__kernel(void)
{
    return PyModuleDef_Init(&definition);
}
