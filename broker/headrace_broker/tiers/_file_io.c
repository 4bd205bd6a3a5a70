/* Writes and syncs of many files in one call, with the GIL released throughout.
 *
 * A Python thread must take the GIL back after each system call, and each time that stalls the
 * event loop for two context switches. A spill of 100 partitions makes a thousand such calls.
 * file_io_twin.py documents each exported function, and the same tests run against both. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

#ifndef O_DIRECT
#define O_DIRECT 0
#endif

enum {
    PAGE_BYTES = 4096,
    /* A smaller part is copied into the buffer, to share a system call with its neighbours. */
    GATHER_BELOW_BYTES = 512 << 10,
};

/* One file's write. `parts` are held until it is done, so their memory cannot go away. */
typedef struct {
    const char *path;
    long long position;
    Py_buffer *parts;
    Py_ssize_t count;
    int is_bulk;
} Write;

/* A file being written. `cached` is opened only if some bytes cannot go by direct I/O. */
typedef struct {
    const char *path;
    int cached, direct;
    off_t position;
} File;

static int open_to_write(const char *path, int flags)
{
    return open(path, O_WRONLY | O_CREAT | O_CLOEXEC | flags, 0600);
}

/* Functions that return an int give 0, or -1 with errno set. */
static int write_all(File *file, int fd, const char *data, size_t size)
{
    while (size) {
        ssize_t written = pwrite(fd, data, size, file->position);
        if (written < 0 && errno != EINTR)
            return -1;
        if (written > 0)
            data += written, size -= written, file->position += written;
    }
    return 0;
}

static int write_cached(File *file, const char *data, size_t size)
{
    if (size && file->cached < 0 && (file->cached = open_to_write(file->path, 0)) < 0)
        return -1;
    return write_all(file, file->cached, data, size);
}

/* Write bytes that are aligned in memory as in the file. Whole pages bypass the page cache. */
static int write_aligned(File *file, const char *data, size_t size)
{
    size_t head = (size_t)-file->position % PAGE_BYTES;
    if (file->direct < 0 || head >= size)
        return write_cached(file, data, size);
    size_t tail = size - (size - head) % PAGE_BYTES;
    if (write_cached(file, data, head) || write_all(file, file->direct, data + head, tail - head))
        return -1;
    return write_cached(file, data + tail, size - tail);
}

static int write_parts(File *file, const Write *w, char *buffer, size_t buffer_size)
{
    size_t start = file->position % PAGE_BYTES, end = start;
    for (Py_ssize_t i = 0; i < w->count; i++) {
        const char *data = w->parts[i].buf;
        size_t size = w->parts[i].len;
        int stays = size >= GATHER_BELOW_BYTES && (uintptr_t)data % PAGE_BYTES == end % PAGE_BYTES;
        while (size) {
            if (end == buffer_size || (stays && size >= PAGE_BYTES && end % PAGE_BYTES == 0)) {
                if (write_aligned(file, buffer + start, end - start))
                    return -1;
                start = end = 0;
                size_t pages = stays ? size - size % PAGE_BYTES : 0;
                if (write_aligned(file, data, pages))
                    return -1;
                data += pages, size -= pages;
            }
            /* Of a part that stays where it is, copy only the pages that it shares with others. */
            size_t room = stays ? PAGE_BYTES - end % PAGE_BYTES : buffer_size - end;
            size_t copied = size < room ? size : room;
            memcpy(buffer + end, data, copied);
            end += copied, data += copied, size -= copied;
        }
    }
    return write_aligned(file, buffer + start, end - start);
}

static int write_file(const Write *w, int is_direct, const Py_buffer *buffer)
{
    File file = {w->path, -1, -1, w->position};
    int fd = open_to_write(w->path, is_direct ? O_DIRECT : 0);
    if (fd < 0)
        return -1;
    *(is_direct ? &file.direct : &file.cached) = fd;
    int result = write_parts(&file, w, buffer->buf, buffer->len), cause = errno;
    if (file.cached >= 0)
        close(file.cached);
    if (file.direct >= 0)
        close(file.direct);
    errno = cause;
    return result;
}

/* Fill `w` from a (path, position, parts, is_bulk) tuple. Return 0 with an exception set. */
static int parse_write(PyObject *tuple, Write *w)
{
    PyObject *parts;
    if (!PyArg_ParseTuple(tuple, "yLO!p", &w->path, &w->position, &PyList_Type, &parts,
                          &w->is_bulk))
        return 0;
    Py_ssize_t count = PyList_Size(parts);
    if (!(w->parts = PyMem_Calloc(count + 1, sizeof *w->parts)))
        return PyErr_NoMemory() != NULL;
    for (; w->count < count; w->count++)
        if (PyObject_GetBuffer(PyList_GetItem(parts, w->count), &w->parts[w->count], PyBUF_SIMPLE))
            return 0;
    return 1;
}

static PyObject *write_files(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *tuples;
    Py_buffer buffer;
    if (!PyArg_ParseTuple(args, "O!w*", &PyList_Type, &tuples, &buffer))
        return NULL;

    Py_ssize_t count = PyList_Size(tuples), parsed = 0, done = 0;
    Write *writes = PyMem_Calloc(count + 1, sizeof *writes);
    if (!writes)
        PyErr_NoMemory();
    else if (buffer.len < PAGE_BYTES || buffer.len % PAGE_BYTES)
        PyErr_SetString(PyExc_ValueError, "the buffer must be whole pages");
    while (!PyErr_Occurred() && parsed < count) {
        parse_write(PyList_GetItem(tuples, parsed), &writes[parsed]);
        parsed++;
    }
    if (!PyErr_Occurred()) {
        Py_BEGIN_ALLOW_THREADS
        for (; done < count; done++) {
            const Write *w = &writes[done];
            int failed = write_file(w, w->is_bulk && O_DIRECT, &buffer);
            if (failed && errno == EINVAL && w->is_bulk) /* This filesystem has no direct I/O. */
                failed = write_file(w, 0, &buffer);
            if (failed)
                break;
        }
        Py_END_ALLOW_THREADS
        if (done < count)
            PyErr_SetFromErrnoWithFilename(PyExc_OSError, writes[done].path);
    }
    for (Write *w = writes; parsed--; w++) {
        while (w->count--)
            PyBuffer_Release(&w->parts[w->count]);
        PyMem_Free(w->parts);
    }
    PyMem_Free(writes);
    PyBuffer_Release(&buffer);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static int sync_descriptor(int fd)
{
#ifdef __APPLE__
    return fcntl(fd, F_FULLFSYNC); /* On macOS, fsync stops at the drive's cache. */
#else
    return fsync(fd);
#endif
}

static PyObject *sync_files(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *list;
    if (!PyArg_ParseTuple(args, "O!", &PyList_Type, &list))
        return NULL;

    Py_ssize_t count = PyList_Size(list), done = 0;
    const char **paths = PyMem_Calloc(count + 1, sizeof *paths);
    if (!paths)
        return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++)
        paths[i] = PyBytes_AsString(PyList_GetItem(list, i));
    int fd = 0, sync_errno = 0;
    if (!PyErr_Occurred()) {
        Py_BEGIN_ALLOW_THREADS
        for (; done < count && (fd = open(paths[done], O_RDONLY | O_CLOEXEC)) >= 0; done++) {
            sync_errno = sync_descriptor(fd) ? errno : 0;
            close(fd);
            if (sync_errno)
                break;
        }
        Py_END_ALLOW_THREADS
        if (fd < 0)
            PyErr_SetFromErrnoWithFilename(PyExc_OSError, paths[done]);
    }
    PyMem_Free(paths);
    if (PyErr_Occurred())
        return NULL;
    return sync_errno ? Py_BuildValue("ni", done, sync_errno) : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"write_files", write_files, METH_VARARGS, NULL},
    {"sync_files", sync_files, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "headrace_broker.tiers._file_io",
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__file_io(void)
{
    return PyModuleDef_Init(&definition);
}
