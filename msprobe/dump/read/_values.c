/* A shortcut for `RecordReader._add` in records.py, which is the reference. It walks the lists and objects of a call's
 * record, and makes the values of None and of tensors that have only statistics. It leaves all else to `_add`. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

enum { DTYPE, SHAPE, MAX, MIN, MEAN, NORM, REQUIRES_GRAD, TYPE, LEAF_KEYS, CLASS_TYPE = LEAF_KEYS, KEY_COUNT };
enum { TENSOR_FIELDS = 10, MAX_DIMENSIONS = 64, MAX_DEPTH = 32 };
static const char *KEY_TEXTS[] = {"dtype", "shape", "Max", "Min", "Mean", "Norm", "requires_grad", "type", "class_type"};
static PyObject *keys[KEY_COUNT], *dot;

/* The fields of a `Shortcut`, and the call in hand. */
typedef struct {
    PyObject *add, *slots, *tensors, *tensor_kinds, *value_type, *tensor_type;
    PyObject *call, *prefix, *values, *role;
} Walk;

static int is_shape(PyObject *shape) {
    if (!PyList_CheckExact(shape) || PyList_GET_SIZE(shape) > MAX_DIMENSIONS) return 0;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(shape); i++) {
        int overflow;
        PyObject *size = PyList_GET_ITEM(shape, i);
        if (!PyLong_CheckExact(size) || PyLong_AsLongLongAndOverflow(size, &overflow) < 0) return 0;
    }
    return 1;
}

/* Says whether the object has valid statistics of a tensor and nothing else, and puts its members into `found`. */
static int is_plain_tensor(PyObject *leaf, PyObject **found) {
    if (PyDict_GET_SIZE(leaf) != LEAF_KEYS) return 0;
    for (int key = 0; key < LEAF_KEYS; key++) {
        if (!(found[key] = PyDict_GetItem(leaf, keys[key]))) return 0;
        if (key >= MAX && key <= NORM && !PyFloat_CheckExact(found[key])) return 0;
    }
    return PyUnicode_CheckExact(found[TYPE]) && PyUnicode_CheckExact(found[DTYPE]) &&
           PyBool_Check(found[REQUIRES_GRAD]) && is_shape(found[SHAPE]);
}

/* Returns a borrowed reference to the one `Tensor` with these fields, or NULL with an exception set. */
static PyObject *shared_tensor(const Walk *walk, PyObject **found) {
    PyTypeObject *type = (PyTypeObject *)walk->tensor_type;
    PyObject *shape = PyList_AsTuple(found[SHAPE]);
    PyObject *fields = shape ? PyTuple_New(TENSOR_FIELDS) : NULL;
    for (int i = 0; fields && i < TENSOR_FIELDS; i++)
        PyTuple_SET_ITEM(fields, i, Py_NewRef(i == SHAPE ? shape : i <= REQUIRES_GRAD ? found[i] : Py_None));
    Py_XDECREF(shape);
    if (!fields) return NULL;
    PyObject *known = PyDict_GetItemWithError(walk->tensors, fields);
    if (!known && !PyErr_Occurred() && !PySet_Add(walk->tensor_kinds, found[TYPE])) {
        PyObject *arguments = PyTuple_Pack(1, fields);
        PyObject *tensor = arguments ? PyTuple_Type.tp_new(type, arguments, NULL) : NULL;
        known = tensor ? PyDict_SetDefault(walk->tensors, tensor, tensor) : NULL;
        Py_XDECREF(arguments);
        Py_XDECREF(tensor);
    }
    Py_DECREF(fields);
    return known;
}

/* These functions return 0, or -1 with an exception set. */
static int add_node(const Walk *walk, PyObject *slot, PyObject *node, int depth);

static int add_value(const Walk *walk, PyObject *slot, PyObject *content) {
    PyObject *name = content ? PyUnicode_Concat(walk->prefix, slot) : NULL;
    PyObject *arguments[] = {name, slot, walk->role, content};
    PyObject *value = name ? PyObject_Vectorcall(walk->value_type, arguments, 4, NULL) : NULL;
    int status = value ? PyList_Append(walk->values, value) : -1;
    Py_XDECREF(name);
    Py_XDECREF(value);
    return status;
}

/* Takes over the reference to `key`, which is NULL if the call that should have given it has failed. */
static int add_child(const Walk *walk, PyObject *slots, PyObject *key, PyObject *child, int depth) {
    PyObject *slot = key ? PyObject_GetItem(slots, key) : NULL;
    int status = slot ? add_node(walk, slot, child, depth + 1) : -1;
    Py_XDECREF(key);
    Py_XDECREF(slot);
    return status;
}

static int add_children(const Walk *walk, PyObject *slot, PyObject *node, int depth) {
    PyObject *slots = PyObject_GetItem(walk->slots, slot), *key, *child;
    int status = slots ? 0 : -1;
    Py_ssize_t i = 0;
    if (PyList_CheckExact(node))
        for (; !status && i < PyList_GET_SIZE(node); i++)
            status = add_child(walk, slots, PyLong_FromSsize_t(i), PyList_GET_ITEM(node, i), depth);
    else
        while (!status && PyDict_Next(node, &i, &key, &child))
            status = add_child(walk, slots, Py_NewRef(key), child, depth);
    Py_XDECREF(slots);
    return status;
}

static int add_node(const Walk *walk, PyObject *slot, PyObject *node, int depth) {
    PyObject *found[LEAF_KEYS];
    int is_object = PyDict_CheckExact(node);
    if (node == Py_None) return add_value(walk, slot, node);
    if (is_object && is_plain_tensor(node, found)) return add_value(walk, slot, shared_tensor(walk, found));
    int is_container = is_object ? !PyDict_GetItem(node, keys[TYPE]) && !PyDict_GetItem(node, keys[CLASS_TYPE])
                                 : PyList_CheckExact(node);
    if (is_container && depth < MAX_DEPTH) return add_children(walk, slot, node, depth);
    PyObject *result = PyObject_CallFunction(walk->add, "OOOOi", walk->call, slot, walk->role, node, depth);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static PyObject *add_sections(PyObject *module, PyObject *args) {
    Walk walk;
    PyObject *sections, *name, *record;
    if (!PyArg_ParseTuple(args, "(O!OOO!O!OO!)OUO!O!", &PyTuple_Type, &sections, &walk.add, &walk.slots, &PyDict_Type,
                          &walk.tensors, &PySet_Type, &walk.tensor_kinds, &walk.value_type, &PyType_Type,
                          &walk.tensor_type, &walk.call, &name, &PyList_Type, &walk.values, &PyDict_Type, &record))
        return NULL;
    int status = (walk.prefix = PyUnicode_Concat(name, dot)) ? 0 : -1;
    for (Py_ssize_t i = 0; !status && i < PyTuple_GET_SIZE(sections); i++) {
        PyObject *fields = PyTuple_GET_ITEM(sections, i), *key = PyTuple_GetItem(fields, 0), *word;
        PyObject *section = key ? PyDict_GetItem(record, key) : NULL;
        if (!key || (section && !PyArg_ParseTuple(fields, "UUO", &key, &word, &walk.role)))
            status = -1;
        else if (section && PyObject_IsTrue(section))
            status = add_node(&walk, word, section, 0);
    }
    Py_XDECREF(walk.prefix);
    return status ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"add_sections", add_sections, METH_VARARGS, "Add the values in the sections of a call's record to its list."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_values", .m_methods = methods};

PyMODINIT_FUNC PyInit__values(void) {
    for (int key = 0; key < KEY_COUNT; key++)
        if (!(keys[key] = PyUnicode_InternFromString(KEY_TEXTS[key]))) return NULL;
    return (dot = PyUnicode_InternFromString(".")) ? PyModuleDef_Init(&definition) : NULL;
}
