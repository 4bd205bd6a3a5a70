/* Copies rows of fixed-width columns out of many blocks. gather_twin.py documents the function,
 * and the same tests run against both. The caller has checked every address and row number. */

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

enum {
    ROW_BITS = 32,
    /* For a smaller copy, getting the GIL back may take longer than the copy. */
    RELEASE_GIL_BYTES = 512 << 10,
};

typedef struct {
    const int64_t *sources; /* One column of the matrix of addresses, so strided by `columns`. */
    Py_ssize_t columns;
    const int64_t *places;
    const int64_t *counts;
    Py_ssize_t runs;
} Column;

static inline const char *row_at(const Column *column, Py_ssize_t run, size_t width)
{
    int64_t place = column->places[run];
    int64_t address = column->sources[(place >> ROW_BITS) * column->columns];
    return (const char *)(intptr_t)address + (uint32_t)place * width;
}

/* Inlined with a constant `width`, each memcpy becomes one load and one store. */
static inline void copy_single_rows(char *target, Column column, size_t width)
{
    for (Py_ssize_t run = 0; run < column.runs; run++)
        memcpy(target + run * width, row_at(&column, run, width), width);
}

static void copy_column(char *target, Column column, size_t width)
{
    if (column.counts) {
        for (Py_ssize_t run = 0; run < column.runs; run++) {
            memcpy(target, row_at(&column, run, width), column.counts[run] * width);
            target += column.counts[run] * width;
        }
    } else if (width == 8) {
        copy_single_rows(target, column, 8);
    } else if (width == 4) {
        copy_single_rows(target, column, 4);
    } else if (width == 1) {
        copy_single_rows(target, column, 1);
    } else {
        copy_single_rows(target, column, width);
    }
}

static PyObject *copy_rows(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    Py_buffer target, positions, widths, sources, places, counts;
    if (!PyArg_ParseTuple(arguments, "w*y*y*y*y*z*", &target, &positions, &widths, &sources,
                          &places, &counts))
        return NULL;
    Py_ssize_t columns = widths.len / 8;
    PyThreadState *state = target.len >= RELEASE_GIL_BYTES ? PyEval_SaveThread() : NULL;
    for (Py_ssize_t at = 0; at < columns; at++) {
        Column column = {(int64_t *)sources.buf + at, columns, places.buf, counts.buf,
                         places.len / 8};
        copy_column((char *)target.buf + ((int64_t *)positions.buf)[at], column,
                    ((int64_t *)widths.buf)[at]);
    }
    if (state)
        PyEval_RestoreThread(state);
    Py_buffer *held[] = {&target, &positions, &widths, &sources, &places, &counts};
    for (size_t at = 0; at < sizeof held / sizeof *held; at++)
        PyBuffer_Release(held[at]);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"copy_rows", copy_rows, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "headrace.stream._gather",
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__gather(void)
{
    return PyModuleDef_Init(&definition);
}
