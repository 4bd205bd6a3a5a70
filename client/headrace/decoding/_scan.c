/* The loops that run once for each value of an Avro or Protobuf record. scan_twin.py documents each
 * exported function, and the same tests run against both. Record bytes are untrusted. The tables
 * come from our own code, and are checked only as far as memory safety needs. */

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The scans need a little-endian processor."
#endif

enum { MAX_EMPTY_ITEMS = 1024, MAX_GROUP_DEPTH = 100, WORD = 8, CACHE_LINE = 64, PAGE = 4096 };

/* The fault for which Python's exception is already set. */
static const char RAISED[] = "";
static const char TRUNCATED[] = "it ends in the middle of a value";
static const char OUT_OF_RANGE[] = "a number is out of range";

/* pyarrow.allocate_buffer. Arrow's pool keeps its pages between calls, and malloc does not: page
 * faults would take as long as the scan. */
static PyObject *allocate_buffer;

/* A growing array of 64-bit words, within a memoryview. */
typedef struct {
    int64_t *next, *limit, *start;
    PyObject *view;
    Py_ssize_t skew;
} Vector;

/* A bounded read position. A read that fails records the first fault, and returns zero. */
typedef struct {
    const uint8_t *at, *end, *data, *data_end;
    const char *fault;
    /* The capacity that a vector starts with. */
    Py_ssize_t first_words;
} Cursor;

static Cursor cursor_over(const Py_buffer *data, Py_ssize_t rows)
{
    const uint8_t *start = data->buf;
    return (Cursor){.data = start, .data_end = start + data->len, .first_words = rows + 16};
}

static inline int64_t fail(Cursor *c, const char *fault)
{
    if (!c->fault)
        c->fault = fault;
    c->at = c->end;
    return 0;
}

static inline int64_t length_of(const Vector *v)
{
    return v->next - v->start;
}

static int grow(Cursor *c, Vector *v)
{
    if (c->fault)
        return 0;
    Py_ssize_t length = length_of(v), capacity = length ? 3 * length : c->first_words;
    /* Vectors fill in step. At equal places in their pages, they would share one cache set. */
    Py_ssize_t skew = (uintptr_t)v / sizeof *v * CACHE_LINE % PAGE;
    PyObject *buffer = PyObject_CallFunction(allocate_buffer, "n", skew + capacity * WORD);
    PyObject *view = buffer ? PyMemoryView_FromObject(buffer) : NULL;
    Py_XDECREF(buffer);
    Py_buffer memory;
    if (!view || PyObject_GetBuffer(view, &memory, PyBUF_WRITABLE) < 0) {
        Py_XDECREF(view);
        return fail(c, RAISED);
    }
    int64_t *start = (int64_t *)((char *)memory.buf + skew);
    PyBuffer_Release(&memory);
    if (length)
        memcpy(start, v->start, length * WORD);
    Py_XDECREF(v->view);
    *v = (Vector){start + length, start + capacity, start, view, skew};
    return 1;
}

static inline void push(Cursor *c, Vector *v, int64_t word)
{
    if (v->next != v->limit || grow(c, v))
        *v->next++ = word;
}

static uint64_t read_varint_bytewise(Cursor *c)
{
    uint64_t value = 0;
    for (int shift = 0; c->at < c->end; shift += 7) {
        uint8_t byte = *c->at++;
        if (shift == 63 && byte > 1)
            return fail(c, OUT_OF_RANGE);
        value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return value;
    }
    return fail(c, TRUNCATED);
}

/* Read up to eight bytes with no branch on their number, which a processor cannot predict. */
static inline uint64_t read_varint(Cursor *c)
{
    uint64_t bits;
    if (c->data_end - c->at < WORD)
        return read_varint_bytewise(c);
    memcpy(&bits, c->at, WORD);
    uint64_t stops = ~bits & 0x8080808080808080;
    int size = stops ? __builtin_ctzll(stops) / 8 + 1 : 0;
    if (!size || size > c->end - c->at)
        return read_varint_bytewise(c);
    c->at += size;
    bits &= stops ^ (stops - 1);
    /* Close the gaps between groups of 7 bits, then of 14, then of 28. */
    bits = (bits & 0x007f007f007f007f) | (bits & 0x7f007f007f007f00) >> 1;
    bits = (bits & 0x00003fff00003fff) | (bits & 0x3fff00003fff0000) >> 2;
    return (bits & 0x000000000fffffff) | (bits & 0x0fffffff00000000) >> 4;
}

/* Read a varint that usually has one byte, such as a tag or an index. */
static inline uint64_t read_small_varint(Cursor *c)
{
    return c->at < c->end && *c->at < 0x80 ? *c->at++ : read_varint_bytewise(c);
}

static inline int64_t position_of(const Cursor *c)
{
    return c->at - c->data;
}

/* Step over `size` bytes, and return the position of the first. */
static inline int64_t skip(Cursor *c, uint64_t size)
{
    if (size > (uint64_t)(c->end - c->at))
        return fail(c, TRUNCATED);
    c->at += size;
    return position_of(c) - size;
}

static inline uint64_t read_little_endian(Cursor *c, int size)
{
    uint64_t value = 0;
    if (size > c->end - c->at)
        return fail(c, TRUNCATED);
    memcpy(&value, c->at, size);
    c->at += size;
    return value;
}

/* Return whether each position is within 0 and `limit`, and none is less than the one before. */
static int ascends(const int64_t *positions, Py_ssize_t count, int64_t limit)
{
    int64_t last = 0;
    for (Py_ssize_t i = 0; i < count; last = positions[i++])
        if (positions[i] < last)
            return 0;
    return last <= limit;
}

/* Free the vectors. Return a list of views of their contents, or raise the fault. */
static PyObject *finish(Vector *vectors, Py_ssize_t count, const char *fault)
{
    if (fault && fault != RAISED)
        PyErr_SetString(PyExc_ValueError, fault);
    PyObject *list = fault ? NULL : PyList_New(count);
    for (Py_ssize_t i = 0; vectors && i < count; i++) {
        Vector *v = &vectors[i];
        if (list) {
            Py_ssize_t end = v->skew + length_of(v) * WORD;
            PyObject *words = v->view ? PySequence_GetSlice(v->view, v->skew, end)
                                      : PyBytes_FromString("");
            if (!words || PyList_SetItem(list, i, words) < 0)
                Py_CLEAR(list);
        }
        Py_XDECREF(v->view);
    }
    free(vectors);
    return list;
}

static const char *no_memory(void)
{
    PyErr_NoMemory();
    return RAISED;
}

/* Avro */

enum { BOOLEAN, INT, LONG, FLOAT, DOUBLE, BYTES, FIXED, ENUM, RECORD, UNION, ARRAY, TOO_DEEP };

typedef struct {
    int64_t kind, size, end;
} Node;

typedef struct {
    Cursor cursor;
    const Node *nodes;
    Vector *vectors;
    int64_t empty_items;
} AvroScan;

static void scan_nodes(AvroScan *s, int64_t node, int64_t end);

static inline int64_t from_zigzag(uint64_t bits)
{
    return (int64_t)(bits >> 1) ^ -(int64_t)(bits & 1);
}

static inline int64_t read_long(Cursor *c)
{
    return from_zigzag(read_varint(c));
}

static inline int64_t read_small_long(Cursor *c)
{
    return from_zigzag(read_small_varint(c));
}

/* Scan the blocks of an array or a map, and return the number of items. */
static int64_t scan_blocks(AvroScan *s, int64_t node)
{
    Cursor *c = &s->cursor;
    int64_t items = 0, count;
    while ((count = read_small_long(c))) {
        int64_t size = count < 0 ? read_long(c) : 0;
        const uint8_t *block_start = c->at;
        for (uint64_t left = count < 0 ? -(uint64_t)count : (uint64_t)count; left; left--) {
            const uint8_t *item_start = c->at;
            scan_nodes(s, node + 1, s->nodes[node].end);
            if (c->at == item_start && ++s->empty_items > MAX_EMPTY_ITEMS)
                fail(c, "it has too many array items that take no bytes");
            if (c->fault)
                return 0;
            items++;
        }
        if (count < 0 && c->at - block_start != size)
            return fail(c, "an array block has the wrong size");
    }
    return items;
}

static int64_t scan_union(AvroScan *s, int64_t node)
{
    int64_t branch = read_small_long(&s->cursor), child = node + 1, end = s->nodes[node].end;
    for (int64_t i = 0; i < branch && child < end; i++)
        child = s->nodes[child].end;
    if (branch < 0 || child >= end)
        return fail(&s->cursor, "a union has no such branch");
    scan_nodes(s, child, s->nodes[child].end);
    return branch;
}

/* Scan one value of each of the sibling nodes from `node` to `end`. */
static void scan_nodes(AvroScan *s, int64_t node, int64_t end)
{
    Cursor *c = &s->cursor;
    for (; node < end && !c->fault; node = s->nodes[node].end) {
        const Node *n = &s->nodes[node];
        int64_t word;
        switch (n->kind) {
        case BOOLEAN:
            word = read_little_endian(c, 1);
            if (word > 1)
                fail(c, "a boolean is neither 0 nor 1");
            break;
        case INT:
            word = read_long(c);
            if (word < INT32_MIN || word > INT32_MAX)
                fail(c, OUT_OF_RANGE);
            break;
        case LONG:
            word = read_long(c);
            break;
        case FLOAT:
            word = read_little_endian(c, 4);
            break;
        case DOUBLE:
            word = read_little_endian(c, 8);
            break;
        case BYTES:
        case FIXED:
            push(c, &s->vectors[node], skip(c, n->kind == FIXED ? n->size : read_small_long(c)));
            word = position_of(c);
            break;
        case ENUM:
            word = read_small_long(c);
            if (word < 0 || word >= n->size)
                fail(c, "an enum has no such symbol");
            break;
        case RECORD:
            scan_nodes(s, node + 1, n->end);
            continue;
        case UNION:
            word = scan_union(s, node);
            break;
        case ARRAY:
            word = scan_blocks(s, node);
            break;
        default:
            word = fail(c, "a recursive type is nested too deep");
        }
        push(c, &s->vectors[node], word);
    }
}

static const char *scan_bodies(AvroScan *s, Py_ssize_t node_count, const int64_t *offsets,
                               Py_ssize_t offset_count)
{
    Cursor *c = &s->cursor;
    for (Py_ssize_t i = 0; i < node_count; i++)
        if (s->nodes[i].end <= i || s->nodes[i].end > node_count)
            return "the table is invalid";
    for (Py_ssize_t i = 1; i < offset_count && !c->fault; i++) {
        c->at = c->data + offsets[i - 1];
        c->end = c->data + offsets[i];
        s->empty_items = 0;
        scan_nodes(s, 0, node_count);
        if (c->at != c->end)
            fail(c, "bytes follow its last value");
    }
    return c->fault;
}

static PyObject *scan_avro(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer data, offsets, table;
    if (!PyArg_ParseTuple(args, "y*y*y*", &data, &offsets, &table))
        return NULL;

    Py_ssize_t node_count = table.len / sizeof(Node), offset_count = offsets.len / WORD;
    AvroScan s = {.cursor = cursor_over(&data, offset_count), .nodes = table.buf};
    s.vectors = calloc(node_count + 1, sizeof *s.vectors);
    int valid = ascends(offsets.buf, offset_count, data.len);
    const char *fault = !s.vectors ? no_memory()
                        : valid    ? scan_bodies(&s, node_count, offsets.buf, offset_count)
                                   : "the positions are invalid";
    PyBuffer_Release(&data);
    PyBuffer_Release(&offsets);
    PyBuffer_Release(&table);
    return finish(s.vectors, node_count, fault);
}

/* Protobuf */

enum { VARINT, I64, LEN, START_GROUP, END_GROUP, I32 };
enum { SINGULAR, REPEATED, IMPLICIT };

typedef struct {
    int64_t number, wire_type, label, oneof;
} Field;

typedef struct {
    Cursor cursor;
    const Field *fields;
    Py_ssize_t field_count;
    /* Two for each field: its offsets, then its values. */
    Vector *vectors;
    /* For each oneof, the index of the member that was last seen, in this row or an earlier one. */
    Py_ssize_t *members;
    int strict;
} ProtobufScan;

/* Read a tag or a length, which protobuf limits to five bytes and 32 bits. */
static inline uint32_t read_varint32(Cursor *c)
{
    const uint8_t *start = c->at;
    uint64_t value = read_small_varint(c);
    return value > UINT32_MAX || c->at - start > 5 ? fail(c, OUT_OF_RANGE) : (int64_t)value;
}

static inline uint64_t read_number(Cursor *c, int64_t wire_type)
{
    return wire_type == VARINT ? read_varint(c)
           : wire_type == I64  ? read_little_endian(c, 8)
                               : read_little_endian(c, 4);
}

/* Step over the value that follows a tag. For a group, return where its fields end. */
static int64_t skip_value(Cursor *c, uint32_t tag, int depth)
{
    int wire_type = tag & 7;
    if (tag < 8 || wire_type == END_GROUP || wire_type > I32 || depth > MAX_GROUP_DEPTH)
        return fail(c, "a field's tag is invalid");
    if (wire_type == LEN)
        return skip(c, read_varint32(c));
    if (wire_type != START_GROUP)
        return read_number(c, wire_type);
    while (!c->fault) {
        int64_t end = position_of(c);
        uint32_t inner = read_varint32(c);
        if (inner == tag + 1)
            return end;
        skip_value(c, inner, depth + 1);
    }
    return 0;
}

/* Return the index of a field, or -1. Fields usually come in order, so look near `guess` first. */
static inline Py_ssize_t find_field(const ProtobufScan *s, int64_t number, Py_ssize_t guess)
{
    for (Py_ssize_t i = guess; i < s->field_count && i < guess + 4; i++)
        if (s->fields[i].number == number)
            return i;
    Py_ssize_t low = 0, high = s->field_count;
    while (low < high) {
        Py_ssize_t middle = (low + high) / 2;
        if (s->fields[middle].number < number)
            low = middle + 1;
        else
            high = middle;
    }
    return low < s->field_count && s->fields[low].number == number ? low : -1;
}

/* Make a field its oneof's member, and discard this row's values of the one that it replaces. */
static inline void choose_member(ProtobufScan *s, Py_ssize_t index)
{
    Py_ssize_t *member = &s->members[s->fields[index].oneof];
    if (*member >= 0 && *member != index) {
        Vector *offsets = &s->vectors[2 * *member], *values = offsets + 1;
        values->next = values->start + offsets->next[-1];
    }
    *member = index;
}

static inline void scan_field(ProtobufScan *s, Py_ssize_t index, uint32_t tag)
{
    Cursor *c = &s->cursor;
    const Field *field = &s->fields[index];
    Vector *values = &s->vectors[2 * index + 1];
    int wire_type = tag & 7;
    if (field->oneof >= 0)
        choose_member(s, index);
    if (wire_type != field->wire_type) {
        if (wire_type != LEN || field->label != REPEATED || field->wire_type == START_GROUP) {
            fail(c, "a field has the wrong wire type");
            return;
        }
        int64_t start = skip(c, read_varint32(c));
        Cursor packed = *c;
        packed.at = c->data + start;
        packed.end = c->at;
        while (packed.at < packed.end && !packed.fault)
            push(&packed, values, read_number(&packed, field->wire_type));
        c->fault = packed.fault;
    } else if (wire_type == LEN) {
        push(c, values, skip(c, read_varint32(c)));
        push(c, values, position_of(c));
    } else if (wire_type == START_GROUP) {
        push(c, values, position_of(c));
        push(c, values, skip_value(c, tag, 0));
    } else if (field->label == IMPLICIT)
        values->next[-1] = read_number(c, wire_type);
    else
        push(c, values, read_number(c, wire_type));
}

static void scan_span(ProtobufScan *s, const int64_t *span)
{
    Cursor *c = &s->cursor;
    Py_ssize_t index = -1;
    c->at = c->data + span[0];
    c->end = c->data + span[1];
    while (c->at < c->end && !c->fault) {
        uint32_t tag = read_varint32(c);
        if ((index = find_field(s, tag >> 3, index + 1)) >= 0)
            scan_field(s, index, tag);
        else if (s->strict)
            fail(c, "a map's entry has an unknown field");
        else
            skip_value(c, tag, 0);
    }
}

static const char *scan_rows(ProtobufScan *s, const int64_t *spans, const int64_t *rows,
                             Py_ssize_t offset_count)
{
    Cursor *c = &s->cursor;
    for (Py_ssize_t i = 0; i < s->field_count; i++) {
        if (s->fields[i].oneof >= (s->fields[i].label == IMPLICIT ? 0 : s->field_count))
            return "the table is invalid";
        s->members[i] = -1;
    }
    for (Py_ssize_t row = 0; row < offset_count && !c->fault; row++) {
        int is_last = row + 1 == offset_count;
        for (Py_ssize_t i = 0; i < s->field_count; i++) {
            Vector *offsets = &s->vectors[2 * i], *values = offsets + 1;
            if (s->fields[i].label != IMPLICIT)
                push(c, offsets, length_of(values));
            else if (!is_last)
                push(c, values, 0);
        }
        for (int64_t span = rows[row]; !is_last && span < rows[row + 1]; span++)
            scan_span(s, &spans[2 * span]);
    }
    return c->fault;
}

static PyObject *scan_protobuf(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer data, spans, rows, table;
    int strict;
    if (!PyArg_ParseTuple(args, "y*y*y*y*p", &data, &spans, &rows, &table, &strict))
        return NULL;

    Py_ssize_t count = table.len / sizeof(Field), offset_count = rows.len / WORD;
    Py_ssize_t span_count = spans.len / (2 * WORD);
    ProtobufScan s = {cursor_over(&data, offset_count), table.buf, count, .strict = strict};
    s.vectors = calloc(2 * count + 1, sizeof *s.vectors);
    s.members = calloc(count + 1, sizeof *s.members);
    int valid = ascends(spans.buf, 2 * span_count, data.len) &&
                ascends(rows.buf, offset_count, span_count);
    const char *fault = !s.vectors || !s.members ? no_memory()
                        : valid                  ? scan_rows(&s, spans.buf, rows.buf, offset_count)
                                                 : "the positions are invalid";
    free(s.members);
    PyBuffer_Release(&data);
    PyBuffer_Release(&spans);
    PyBuffer_Release(&rows);
    PyBuffer_Release(&table);
    return finish(s.vectors, 2 * count, fault);
}

static PyMethodDef methods[] = {
    {"scan_avro", scan_avro, METH_VARARGS, NULL},
    {"scan_protobuf", scan_protobuf, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_scan", .m_methods = methods};

PyMODINIT_FUNC PyInit__scan(void)
{
    PyObject *pyarrow = PyImport_ImportModule("pyarrow");
    allocate_buffer = pyarrow ? PyObject_GetAttrString(pyarrow, "allocate_buffer") : NULL;
    Py_XDECREF(pyarrow);
    return allocate_buffer ? PyModule_Create(&module) : NULL;
}
