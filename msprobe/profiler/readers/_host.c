/* Nesting the events of one thread. `nest_in_numpy` in host.py is the reference, and explains the arguments. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>

enum { RECENT_BITS = 13 };

typedef struct {
    int32_t enclosing, name, context;
} Found;

/* Returns -1 with an exception set if `number_of` raises one. Its last answers are kept in `recent`. */
static inline int32_t find_context(int32_t enclosing, int32_t name, PyObject *number_of, Found *recent) {
    uint32_t hash = (uint32_t)enclosing * 0x9E3779B1u + (uint32_t)name * 0x85EBCA6Bu;
    Found *found = &recent[hash >> (32 - RECENT_BITS)];
    if (found->enclosing != enclosing || found->name != name) {
        PyObject *number = PyObject_CallFunction(number_of, "ii", enclosing, name);
        *found = (Found){enclosing, name, number ? PyLong_AsLong(number) : -1};
        Py_XDECREF(number);
    }
    return found->context;
}

static void nest(const int64_t *starts, const double *lengths, int32_t *names, int32_t *parents, int32_t count,
                 PyObject *number_of) {
    Found recent[1 << RECENT_BITS];
    memset(recent, -1, sizeof recent);
    for (int32_t event = 0; event < count; event++) {
        double middle = (double)(starts[event] - starts[0]) + lengths[event] * 500;
        int32_t parent = event - 1;
        while (parent >= 0 && (double)(starts[parent] - starts[0]) + lengths[parent] * 1000 <= middle)
            parent = parents[parent];
        parents[event] = parent;
        if ((names[event] = find_context(parent < 0 ? 0 : names[parent], names[event], number_of, recent)) < 0) return;
    }
}

static PyObject *nest_in_c(PyObject *module, PyObject *args) {
    Py_buffer starts, lengths, names, parents;
    PyObject *number_of;
    if (!PyArg_ParseTuple(args, "y*y*w*w*O", &starts, &lengths, &names, &parents, &number_of)) return NULL;
    Py_ssize_t count = starts.len / 8;
    if (lengths.len != 8 * count || names.len != 4 * count || parents.len != 4 * count || count > INT32_MAX)
        PyErr_SetString(PyExc_ValueError, "the columns differ in length");
    else
        nest(starts.buf, lengths.buf, names.buf, parents.buf, count, number_of);
    PyBuffer_Release(&starts), PyBuffer_Release(&lengths), PyBuffer_Release(&names), PyBuffer_Release(&parents);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"nest_in_c", nest_in_c, METH_VARARGS, "Find the parent and the context of each event."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_host", .m_methods = methods};

PyMODINIT_FUNC PyInit__host(void) { return PyModuleDef_Init(&definition); }
