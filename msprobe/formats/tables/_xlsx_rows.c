/* The XML of a sheet's rows. `rows_in_python` in xlsx_rows.py is the reference, and explains the arguments. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

typedef struct {
    char *bytes;
    Py_ssize_t length, room;
} Text;

/* The fields of a `Style`. */
typedef struct {
    PyObject *known, *opening, *strings, *digits, *span_type;
} Style;

/* These functions return 0, or -1 with an exception set. */
static inline int append(Text *text, const char *bytes, Py_ssize_t length) {
    if (length > text->room - text->length) {
        Py_ssize_t room = 2 * (text->length + length);
        char *grown = PyMem_Realloc(text->bytes, room);
        if (!grown) return PyErr_NoMemory(), -1;
        text->bytes = grown, text->room = room;
    }
    if (length) memcpy(text->bytes + text->length, bytes, length);
    text->length += length;
    return 0;
}

#define APPEND_LITERAL(text, literal) append(text, literal, sizeof literal - 1)

static int append_bytes(Text *text, PyObject *object) {
    char *bytes;
    Py_ssize_t length;
    return PyBytes_AsStringAndSize(object, &bytes, &length) ? -1 : append(text, bytes, length);
}

/* Takes over the reference to `object`, which is NULL if the call that should have given it has failed. */
static int append_result(Text *text, PyObject *object) {
    int status = object ? append_bytes(text, object) : -1;
    Py_XDECREF(object);
    return status;
}

static int append_number(Text *text, size_t number) {
    char digits[24], *first = digits + sizeof digits;
    do *--first = '0' + number % 10;
    while (number /= 10);
    return append(text, first, digits + sizeof digits - first);
}

static int append_string_cell(Text *text, PyObject *cell, const Style *style) {
    PyObject *index = PyDict_GetItemWithError(style->strings, cell), *next = NULL;
    if (!index && !PyErr_Occurred() && (next = PyLong_FromSsize_t(PyDict_GET_SIZE(style->strings))))
        index = PyDict_SetDefault(style->strings, cell, next);
    Py_ssize_t number = index ? PyLong_AsSsize_t(index) : -1;
    Py_XDECREF(next);
    if (number == -1 && PyErr_Occurred()) return -1;
    if (append_bytes(text, style->opening) || APPEND_LITERAL(text, " t=\"s\"><v>")) return -1;
    return append_number(text, number) ? -1 : APPEND_LITERAL(text, "</v></c>");
}

static int append_number_cell(Text *text, PyObject *cell, const Style *style) {
    if (append_bytes(text, style->opening) || APPEND_LITERAL(text, "><v>")) return -1;
    return append_result(text, PyObject_CallOneArg(style->digits, cell)) ? -1 : APPEND_LITERAL(text, "</v></c>");
}

static int append_cell(Text *text, PyObject *cell, const Style *style) {
    if (PyFloat_CheckExact(cell) || PyLong_CheckExact(cell)) return append_number_cell(text, cell, style);
    if (PyUnicode_CheckExact(cell) && PyUnicode_GET_LENGTH(cell)) return append_string_cell(text, cell, style);
    return append_result(text, PyObject_GetItem(style->known, cell));
}

static int append_span(Text *text, PyObject *span, const Style *style) {
    PyObject *known = PyDict_GetItemWithError(style->known, span);
    if (known) return append_bytes(text, known);
    PyObject *cells = PyErr_Occurred() ? NULL : PyObject_GetAttrString(span, "cells");
    if (!cells) return -1;
    Py_ssize_t start = text->length, count = PyTuple_Size(cells);
    int status = count < 0 ? -1 : 0;
    for (Py_ssize_t i = 0; i < count && !status; i++) status = append_cell(text, PyTuple_GET_ITEM(cells, i), style);
    Py_DECREF(cells);
    PyObject *xml = status ? NULL : PyBytes_FromStringAndSize(text->bytes + start, text->length - start);
    status = xml ? PyDict_SetItem(style->known, span, xml) : -1;
    Py_XDECREF(xml);
    return status;
}

static int append_row(Text *text, Py_ssize_t number, PyObject *styled_row, PyObject *styles) {
    Py_ssize_t look;
    PyObject *cells, *fields;
    Style style;
    if (!PyArg_ParseTuple(styled_row, "nO!", &look, &PyTuple_Type, &cells)) return -1;
    if (!(fields = PyTuple_GetItem(styles, look))) return -1;
    if (!PyArg_ParseTuple(fields, "O!SO!OO", &PyDict_Type, &style.known, &style.opening, &PyDict_Type, &style.strings,
                          &style.digits, &style.span_type))
        return -1;
    if (APPEND_LITERAL(text, "<row r=\"") || append_number(text, number) || APPEND_LITERAL(text, "\">")) return -1;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(cells); i++) {
        PyObject *cell = PyTuple_GET_ITEM(cells, i);
        int is_span = (PyObject *)Py_TYPE(cell) == style.span_type;
        if (is_span ? append_span(text, cell, &style) : append_cell(text, cell, &style)) return -1;
    }
    return APPEND_LITERAL(text, "</row>");
}

static PyObject *rows_in_c(PyObject *module, PyObject *args) {
    PyObject *rows, *styles;
    Py_ssize_t first;
    if (!PyArg_ParseTuple(args, "O!nO!", &PyTuple_Type, &rows, &first, &PyTuple_Type, &styles)) return NULL;
    Text text = {0};
    int status = 0;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(rows) && !status; i++)
        status = append_row(&text, first + i, PyTuple_GET_ITEM(rows, i), styles);
    PyObject *xml = status ? NULL : PyBytes_FromStringAndSize(text.bytes, text.length);
    PyMem_Free(text.bytes);
    return xml;
}

static PyMethodDef methods[] = {
    {"rows_in_c", rows_in_c, METH_VARARGS, "The XML of a sheet's rows."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_xlsx_rows", .m_methods = methods};

PyMODINIT_FUNC PyInit__xlsx_rows(void) { return PyModuleDef_Init(&definition); }
